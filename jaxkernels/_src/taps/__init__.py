"""Sums over positions that are known when tracing: resizing and adaptive pooling."""
