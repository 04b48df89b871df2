"""Decides where a step begins and ends. `states` has the rules, and `tracker` follows them."""
