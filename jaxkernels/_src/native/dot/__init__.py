"""Sums of products in registers, which convolutions, matrix products and attention share."""
