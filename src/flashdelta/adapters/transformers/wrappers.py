"""Finds the stock `forward` of a layer class inside the wrapper that another library has put around it."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from .submodules import is_stock


def places_of_stock_forward(layer: type) -> list[tuple[Any, str]]:
    """The closure cells, modules and class that hold it for the wrapper, each with the name of that attribute."""
    found, seen = [], set()
    pending = [(layer, name, value) for name, value in vars(layer).items()]
    while pending:
        owner, name, function = pending.pop()
        if type(function) is not FunctionType or function.__globals__.get("__package__") == __package__:
            continue
        if is_stock(function):
            if inspect.unwrap(function).__qualname__ == f"{layer.__qualname__}.forward":
                found.append((owner, name))
        elif function not in seen:
            seen.add(function)
            pending += _referents(function)
    return found


def _referents(function: FunctionType) -> Iterator[tuple[Any, str, Any]]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty one
            yield cell, "cell_contents", cell.cell_contents
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    if getattr(module, "__dict__", None) is function.__globals__:
        for name in function.__code__.co_names:
            yield module, name, function.__globals__.get(name)
