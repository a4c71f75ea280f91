"""What the grid operators of ONNX and PyTorch have in common."""

from jaxkernels._src import arguments

BOUNDARIES = ("zeros", "border", "reflection")


def spatial_size(theta: arguments.Array, size: object) -> tuple[int, ...]:
    """The spatial part of an affine grid's `size`, which is `(N, C, *spatial)`."""
    arguments.array_type("theta", theta)
    items = arguments.static("size", size)
    if not isinstance(items, list) or len(items) not in (4, 5):
        raise ValueError(f"size must be (N, C, H, W) or (N, C, D, H, W), got {size!r}")
    rank = len(items) - 2
    if theta.shape != (shape := (items[0], rank, rank + 1)):
        raise ValueError(f"theta has shape {theta.shape}, but must be {shape} for size={items}")
    return arguments.integers("size", items[2:], rank)
