"""Where samerun enters torch. Each file lists its `PATCHES`, and `installation` applies and undoes them.

Nothing is put on a model, so it still pickles and deep-copies.
"""
