"""Calls whose pool, weights and options are fixed once."""

from .call import BoundCall, bind
from .kept import kept

__all__ = ["BoundCall", "bind", "kept"]
