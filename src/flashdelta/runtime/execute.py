"""Runs a call, and keeps a journal true across one whose kernels know only its pool.

Such a call is a prefill, or any call that is given the pool itself. The slots that it resumes from are committed first,
and those that it writes are left with nothing pending. No step of this syncs.
"""

import torch
from torch import Tensor

from ..backends.torch.faults import saved_slots
from ..backends.torch.rows import Rows, step_rows
from ..spec.faults import Fault, raise_earlier, report
from ..spec.journal import DRAFTS, Journal, journal_of, journal_over, use_journal
from ..spec.operands import JOURNAL, PUBLIC_NAMES, Operands
from ..spec.pool import StatePool
from ..spec.problem import Options, Problem, replace
from .arguments import gather_commit
from .controls import Controls
from .plans import describe, is_rehearsing, plan
from .validation.core import check_tensors
from .validation.records import check_journal_serves
from .validation.shapes import expect_shape

_SAVED = PUBLIC_NAMES["snapshots"]


def execute(x: Operands, options: Options, controls: Controls) -> Operands:
    """Return the operands with the results allocated."""
    if isinstance(located := x.target if x.q is None else x.q, Tensor):
        raise_earlier(located.device)
    if x.marks is not None:
        use_journal("state", x.marks)
    if options.commit_rule and options.phase == "prefill":
        return _prefill_over_journal(x, options, controls)
    journal = journal_of("state", x.target) if x.marks is None else None
    saved = None if x.snapshots is None else journal_of(_SAVED, x.snapshots)
    if journal or saved:
        if journal and x.is_draft is not None:
            raise ValueError("state is a pool that a journal wraps: with is_draft, pass that journal")
        if journal and x.record_keys is not None:
            raise ValueError("records cannot be combined with a pool that a journal wraps")
        x = _run_beside(journal, saved, x, options, None, controls)
        return replace(x, target=None) if journal else x  # its other slots may lack their latest tokens
    x, run, addresses = plan(x, options, controls)
    run(x, addresses)
    return x


def _prefill_over_journal(x: Operands, options: Options, controls: Controls) -> Operands:
    assert options.commit_rule
    pool = StatePool(
        x.target, layout=options.layout, null_zero=options.null_zero, history=x.history, rounding_seed=x.rounding_seed
    )
    journal, accepted = journal_over(pool, options.commit_rule, *(getattr(x, name) for name in JOURNAL)), x.accepted
    x = replace(x, history=None if x.conv_weight is None else x.history, rounding_seed=None)
    if x.is_draft is None:
        x = replace(x, accepted=None, **dict.fromkeys(JOURNAL))
    options = replace(options, commit_rule="")
    problem = describe(x, options, controls)
    check_journal_serves(journal.decays, journal.inputs, problem)
    if accepted is not None:
        check_tensors(replace(x, accepted=accepted))
        expect_shape("accepted", accepted, [problem.rows], "one per sequence")
    saved = journal if x.saves_to_own_pool() else journal_of(_SAVED, x.snapshots)
    return _run_beside(journal, saved, x, options, accepted, controls)


def _run_beside(
    journal: Journal | None,
    saved: Journal | None,
    x: Operands,
    options: Options,
    accepted: Tensor | None,
    controls: Controls,
) -> Operands:
    """`journal` wraps the call's pool, and `saved` the one that takes its checkpoints or snapshots."""
    problem = describe(x, options, controls)
    if not problem.rows:
        journal = saved = None
    if journal:
        resumed, blocked, faulty = _resumed(journal, x, problem, accepted)
        slots = torch.arange(problem.rows, device=x.q.device) if x.slots is None else x.slots
        x = replace(x, slots=slots.masked_fill(blocked[:, None] if problem.table_width else blocked, -1))
        committed, commit, committed_addresses = plan(*gather_commit(journal, resumed, accepted, 0), controls)
    x, run, addresses = plan(x, options, controls)
    if is_rehearsing():
        run(x, addresses)
        return x
    if journal:
        fault = Fault.PENDING_DRAFTS if accepted is None else Fault.ACCEPTED
        if not fault.value & options.tolerated:
            report(fault, faulty, sync=controls.check)
        commit(committed, committed_addresses)
    run(x, addresses)
    if journal or saved:
        rows = Rows.of(replace(x, marks=None), problem)
        if journal and options.phase != "verify":
            journal.reset(torch.where(rows.stores, rows.write_slot, -1))
        if saved:
            saved.reset(_written_saves(x, problem, rows))
    return x


def _resumed(journal: Journal, x: Operands, problem: Problem, accepted: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's slot to commit or else -1, whether its drafts make it null, and whether that is a fault.

    Rows may fork from one slot. One of them commits it, and the others must accept as many drafts.
    """
    rows = Rows.of(replace(x, marks=None, is_draft=None), problem)
    drafts = journal.marks[rows.read_slot, 0, DRAFTS] * rows.loads
    rank = torch.where(rows.loads, rows.number + problem.rows * rows.is_empty, 2 * problem.rows)
    first = rank.new_full((len(journal.pool),), 2 * problem.rows).scatter_reduce_(0, rows.read_slot, rank, "amin")
    leader = first[rows.read_slot] % problem.rows
    blocked = drafts > 0
    if accepted is None:
        blocked &= ~rows.is_empty[leader]  # empty rows fork what is settled, and leave the drafts pending
    else:
        blocked &= (accepted < 0) | (accepted > drafts) | (accepted != accepted[leader])
    commits = rows.loads & ~blocked & (leader == rows.number)
    if x.is_draft is not None:  # the kernels that run these rows know the journal
        commits, blocked = (flags & ~step_rows(x, problem) for flags in (commits, blocked))
    return torch.where(commits, rows.read_slot, -1), blocked, blocked & ~rows.is_empty


def _written_saves(x: Operands, problem: Problem, rows: Rows) -> Tensor:
    """The slots that get a checkpoint or a snapshot, among -1s."""
    slots, is_due = saved_slots(x, problem, rows)
    if x.snapshot_positions is not None:  # the last column to name a position gets it
        positions, order = x.snapshot_positions.sort(dim=1, stable=True)
        is_last = positions.diff(dim=1, append=positions[:, -1:] + 1) != 0
        is_due = is_due & is_last.scatter(1, order, is_last)
    return torch.where(is_due, slots, -1)
