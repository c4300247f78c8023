"""How a step divides a head between CTAs, and how those that share something learn of each other."""

from typing import NamedTuple

from ..device import Device
from ..gpu.views import Views
from .target import Target

LARGEST_CLUSTER = 8
_STREAMING_ENTRIES = 4096  # of a state in one CTA. Small CTAs stream best
_MOST_ENTRIES = 64  # in one thread, unless its two rows have more


class Division(NamedTuple):
    ctas: int  # in a head
    warps: int
    cluster: int
    meets: bool  # in device memory, for want of a cluster that is large enough


def divide(views: Views, device: Device, target: Target) -> Division:
    problem, warps = views.problem, _warps_by_ctas(views)
    heads = problem.value_heads // problem.key_heads if views.has_conv else 1  # that share something
    clustered = [ctas for ctas in warps if target.has_clusters and heads * ctas <= LARGEST_CLUSTER]
    choices, wanted = clustered or list(warps), _wanted_ctas(views, device, may_cluster=bool(clustered))
    ctas = min(
        (ctas for ctas in choices if ctas <= wanted), key=lambda ctas: (warps[ctas], -ctas), default=min(choices)
    )
    sharing = heads * ctas if views.has_conv or any(views.pointers("norm_weight marks")) else 1
    return Division(ctas, warps[ctas], sharing if clustered else 1, sharing > 1 and not clustered)


def leaves_card_idle(views: Views, device: Device) -> bool:
    """Whether a CTA for each head would."""
    return 2 * views.problem.rows * views.problem.value_heads <= device.multiprocessors


def _is_one_wave_of_groups(views: Views, device: Device) -> bool:
    """A decode whose whole heads are all resident at once. Clusters of split ones would leave a second wave."""
    problem = views.problem
    shares_history = views.pointer["history"] is not None and problem.value_heads > problem.key_heads
    is_decode = shares_history and problem.row_tokens == 1
    return is_decode and device.multiprocessors < problem.rows * problem.value_heads <= 2 * device.multiprocessors


def _wanted_ctas(views: Views, device: Device, *, may_cluster: bool) -> int:
    if views.route:  # most of its CTAs may only find that their row is another kernel's
        return 1
    if views.pointer["record_keys"] is not None:  # each CTA loads all of a ring's keys
        return 1 + leaves_card_idle(views, device)
    if views.pointer["norm_weight"] is not None and not may_cluster and not leaves_card_idle(views, device):
        return 1  # each CTA would wait for its stores before it could meet the others
    if may_cluster and _is_one_wave_of_groups(views, device):
        return 1
    # A [K, V] state needs twice the rows for loads as wide.
    return views.problem.key_dim * views.problem.value_dim // (_STREAMING_ENTRIES << views.key_major)


def _warps_by_ctas(views: Views) -> dict[int, int]:
    """The fewest warps for each number of CTAs that can hold a head. `csrc/step/params.cuh` has the layouts."""
    problem, has_records = views.problem, views.pointer["record_keys"] is not None
    has_room = 4 * problem.key_dim // 8 <= _MOST_ENTRIES  # for four rows, which eight lanes span
    warp_rows = (16,) if has_records else (8, 16) if has_room else (8,)
    shapes = ((warps * rows, warps) for warps in (8, 6, 4) for rows in warp_rows)
    return {problem.value_dim // rows: warps for rows, warps in shapes if problem.value_dim % rows == 0}
