"""Explain PyTorch's out-of-memory errors, and run PyTorch on an allocator that wastes less.

Importing this package never imports torch.
"""

from ._errors import Error
from ._native import __version__

__all__ = [
    "Error",
    "__version__",
]
