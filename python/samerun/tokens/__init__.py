"""Keeps the rows of single tokens, for `--by-token` and `--check-sampler`."""
