"""The elementwise work and the reductions around layers: read from a jaxpr, and run in a kernel."""
