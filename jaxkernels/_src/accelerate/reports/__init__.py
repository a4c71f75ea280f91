"""The tables of `explain` and `profile`, and what is read to fill them."""
