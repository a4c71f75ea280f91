"""Resizing of uint8 in integers, rounded after each axis, as Pillow and PyTorch do it."""
