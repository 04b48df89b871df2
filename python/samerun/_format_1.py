"""A reference of format 1 is compared as its version recorded it, even where a later one reads otherwise."""

is_imitated = False
