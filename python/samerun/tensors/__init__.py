"""Gets at the bytes of a script's tensors, without running any of its code."""
