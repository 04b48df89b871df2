"""What only `bisect` and `--calibrate` need, since it is too slow or too bulky for every run."""
