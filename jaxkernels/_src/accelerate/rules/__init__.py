"""A rule for each kind of layer, which says how a kernel can take it, or why none can."""
