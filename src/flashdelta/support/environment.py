"""Switches that are set in the environment."""

import os


def read_switch(variable: str) -> bool | None:
    """Any value but 0 or 1 is an error, so that a misspelt one cannot pass for either."""
    value = os.environ.get(variable)
    if value and value not in ("0", "1"):
        raise ValueError(f"{variable} must be 0 or 1, got {value!r}")
    return value == "1" if value else None
