"""A whole linear-attention layer as a torch module, and the loading of other libraries' layers into it."""

from .module import GatedDeltaLayer

__all__ = ["GatedDeltaLayer"]
