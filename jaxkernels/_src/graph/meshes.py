"""What an array's mesh means for a kernel."""

from typing import Any


def is_explicitly_sharded(aval: Any) -> bool:
    """Whether the type may say that devices share the array out, which a kernel would undo."""
    mesh = aval.sharding.mesh
    return any(mesh.shape[axis] > 1 for axis in mesh.explicit_axes)
