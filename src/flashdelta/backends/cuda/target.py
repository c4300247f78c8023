"""What a CUDA kernel is compiled for."""

from typing import NamedTuple


class Target(NamedTuple):
    source: str  # the architecture whose instructions it may use
    card: str  # the one that it is assembled for

    @property
    def has_clusters(self) -> bool:
        """Early launch and bulk prefetch came with them."""
        return int(self.source.removeprefix("sm_").removesuffix("a")) >= 90


HOPPER = Target("sm_90a", "sm_90a")
