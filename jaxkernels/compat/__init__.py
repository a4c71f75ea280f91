"""Front ends with another framework's names, defaults and quirks. All are channels-first."""

from jaxkernels.compat import mnn, paddle_lite

__all__ = ["mnn", "paddle_lite"]
