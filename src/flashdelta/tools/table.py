"""What every tool's report is made of."""

from typing import NamedTuple


class Table(NamedTuple):
    """The first `labels` columns hold text, and the rest figures."""

    title: str
    header: list[str]
    lines: list[list[str]]
    labels: int = 1
