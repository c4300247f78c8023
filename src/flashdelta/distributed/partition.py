"""Which sequences meet a rank's slice of the tokens."""

import itertools
from typing import NamedTuple, Self


class Partition(NamedTuple):
    """One rank's view. Only its first sequence can have begun earlier, and only its last can go on.

    Attributes:
        sequences: The numbers of those with tokens here. An empty one belongs to the rank that holds its offset.
        offsets: Their `cu_seqlens` within the slice.
        earlier: The ranks that hold earlier tokens of the first sequence, and how many each holds.
        goes_on: The last sequence ends on a later rank.
    """

    sequences: list[int]
    offsets: list[int]
    earlier: dict[int, int]
    goes_on: bool

    @classmethod
    def of(cls, rank: int, lengths: list[int], cu_seqlens: list[int] | None) -> Self:
        cuts = [0, *itertools.accumulate(lengths)]
        bounds = [0, cuts[-1]] if cu_seqlens is None else cu_seqlens
        if bounds[-1] != cuts[-1]:
            raise ValueError(f"cu_seqlens ends at {bounds[-1]}, but the ranks hold {cuts[-1]} tokens in all")
        start, stop = cuts[rank : rank + 2]

        def is_here(first: int, end: int) -> bool:
            if first == end:
                return start <= first < stop or (first == cuts[-1] and rank == len(lengths) - 1)
            return max(first, start) < min(end, stop)

        sequences = [n for n, span in enumerate(itertools.pairwise(bounds)) if is_here(*span)]
        if not sequences:
            return cls([], [0], {}, False)
        held = {peer: cuts[peer + 1] - max(cuts[peer], bounds[sequences[0]]) for peer in range(rank)}
        return cls(
            sequences,
            [0, *(min(bounds[n + 1], stop) - start for n in sequences)],
            {peer: tokens for peer, tokens in held.items() if tokens > 0},
            bounds[sequences[-1] + 1] > stop,
        )

    @property
    def first_new(self) -> int:
        """The index in `sequences` of the first one that begins here."""
        return 1 if self.earlier else 0

    @property
    def finished(self) -> list[int]:
        return self.sequences[: len(self.sequences) - self.goes_on]

    @property
    def passes_through(self) -> bool:
        """The slice is the middle of one sequence, so its last state depends on the earlier ranks."""
        return bool(self.earlier) and self.goes_on and len(self.sequences) == 1
