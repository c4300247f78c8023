"""Context-parallel prefill: one long prompt, or a packed batch, cut into a slice for each rank."""

from .exchange import RankError
from .parallel import prefill

__all__ = ["RankError", "prefill"]
