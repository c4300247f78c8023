"""Check mode: read the offsets and slots back from the device and name any that a kernel would treat as null."""

from .call import Operands, Problem


def audit(x: Operands, problem: Problem) -> None:
    if x.cu_seqlens is not None:
        _audit_offsets(x.cu_seqlens.tolist(), problem.tokens)
    if problem.options.pooled:
        reads = list(range(problem.rows)) if x.slots is None else x.slots.tolist()
        writes = reads if x.write_slots is None else x.write_slots.tolist()
        resumes = [True] * problem.rows if x.has_state is None else x.has_state.tolist()
        write_name = "slots" if x.write_slots is None else "write_slots"
        for name, slots in (("slots", reads), (write_name, writes)):
            for row, slot in enumerate(slots):
                if slot >= len(x.target):
                    raise ValueError(f"{name}[{row}] is {slot}, outside the pool of {len(x.target)} slots")
        _audit_conflicts(reads, writes, resumes, write_name, first_live=int(problem.options.null_zero))


def _audit_offsets(offsets: list[int], tokens: int) -> None:
    for index, offset in enumerate(offsets):
        if not 0 <= offset <= tokens:
            raise ValueError(f"cu_seqlens[{index}] is {offset}, outside the {tokens} tokens of q")
        if index and offset < offsets[index - 1]:
            raise ValueError(f"cu_seqlens decreases at index {index}, from {offsets[index - 1]} to {offset}")


def _audit_conflicts(reads: list[int], writes: list[int], resumes: list[bool], write_name: str, first_live: int) -> None:
    live = [row for row, slot in enumerate(reads) if slot >= first_live]
    writers: dict[int, int] = {}
    for row in live:
        slot = writes[row]
        if slot >= first_live and writers.setdefault(slot, row) != row:
            raise ValueError(f"{write_name} has a duplicate: rows {writers[slot]} and {row} both write slot {slot}")
    for row in live:
        if resumes[row] and (writer := writers.get(reads[row], row)) != row:
            raise ValueError(f"slots[{row}] reads slot {reads[row]}, which row {writer} writes")
