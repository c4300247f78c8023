"""Sorts the rows of a call between its kernels, on the device.

A prefill hands its one-token rows to a decode and its drafts to a verify. These are launched after it over the same
tensors, and each kernel leaves alone the rows of the others. The first kernel writes the table that says whose a row
is: its *claim*. That also holds the end of the earlier rows' tokens, which each program would otherwise have to find.
"""

import enum
from collections.abc import Iterator
from dataclasses import replace

import torch

from ...spec.drafts import DraftMode
from ...spec.operands import JOURNAL
from .launch import Strides
from .program import Program
from .views import Views

CLAIM_FIELDS = 4  # the end of the earlier rows, the row's own start, its route, and room to keep it aligned
MANY_ROWS = 256  # from here on, a launch that writes claims costs less than it saves
FEWEST_ROWS_TO_SORT = 16  # fewer one-token rows cost a prefill less than another launch would

_JOURNAL = dict.fromkeys((*JOURNAL, "flush"))
_SAVED = dict.fromkeys(("snapshots", "snapshot_history", "snapshot_slots", "snapshot_positions"))


class Route(enum.IntEnum):
    """`csrc/claims.cuh` has the same numbers."""

    OWN = 0
    DECODE = 1
    VERIFY = 2


def routed(program: Program, views: Views, *, prefers_step: bool) -> Iterator[Views]:
    """The calls that make up this one, in the order of their launches."""
    problem, has_drafts = views.problem, views.pointer["is_draft"] is not None
    has_decodes = prefers_step and _has_decodes(views)
    if has_decodes or has_drafts or (problem.row_tokens is None and problem.rows >= MANY_ROWS):
        claims = program.scratch(torch.int32, problem.rows + 1, CLAIM_FIELDS)
        views = replace(views.replaced(claims=(claims, Strides((0,)))), hands_over_decodes=has_decodes)
    if not (has_decodes or has_drafts):
        yield views
        return
    plain = views.replaced(parents=None, **_JOURNAL)
    yield plain if problem.table_width else plain.replaced(accepted=None)
    if has_decodes:
        yield _decode(views)
    if has_drafts:
        yield _verify(views)


def _has_decodes(views: Views) -> bool:
    problem = views.problem
    if not (problem.may_hand_over_decodes and problem.tokens):
        return False
    is_wanted = problem.longest_draft > 0 or problem.rows >= FEWEST_ROWS_TO_SORT
    return is_wanted and (problem.row_tokens is None or problem.row_tokens == 1)


def _decode(views: Views) -> Views:
    problem = views.problem.as_step("decode")._replace(row_tokens=1)
    views = views.replaced(cu_seqlens=None, is_draft=None, parents=None, **_SAVED)
    return replace(views, problem=problem, route=Route.DECODE)


def _verify(views: Views) -> Views:
    problem, views = views.problem.as_step("verify"), views.replaced(is_draft=None, **_SAVED)
    if problem.table_width:
        pools = {"snapshots": "target"} | (
            {} if problem.drafts is DraftMode.ROLLING else {"snapshot_history": "history"}
        )
        for saved, own in pools.items():
            pointer, (strides, multiple) = views.tensor(own)
            views = views.replaced(**{saved: pointer and (pointer, Strides((*strides, 0), multiple))})
        views = views.replaced(snapshot_slots=views.tensor("slots"))
    live_slots = int(problem.options.null_zero), views.slot_count
    return replace(views, problem=problem, route=Route.VERIFY, snapshot_range=live_slots)
