"""`record --guard`: computes a part of the work twice, and compares the bits."""
