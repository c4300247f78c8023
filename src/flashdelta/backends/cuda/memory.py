"""How much shared memory a step gets. The kernel fits as many tokens as it can, and does not compile with too few."""

from typing import NamedTuple

from ..device import Device
from ..gpu.form import Form
from ..gpu.views import Views
from .division import leaves_card_idle

# Shared memory takes its room from the L1, which loads in flight need. So tiles of tokens are kept small.
_DECLARED_BYTES = 46 << 10
_TILE_TOKENS, _SHORT_TILE_TOKENS, _TILE_RECORDS = 9, 4, 16
_FORK_BYTES = 16 << 10


class Memory(NamedTuple):
    lane_channels: int  # of a vector, of which a warp holds one
    has_short_rows: bool
    tile_tokens: int
    tile_records: int
    shares_fork: bool
    launch_bytes: int  # 0 if the kernel declares its own

    @property
    def most_bytes(self) -> int:
        return self.launch_bytes or _DECLARED_BYTES


def plan_memory(views: Views, form: Form, device: Device, ctas: int) -> Memory:
    problem, has_records = views.problem, views.pointer["record_keys"] is not None
    is_wide = max(problem.key_dim, problem.value_dim) > 32 * 4
    has_short_rows = problem.options.phase == "verify" and problem.longest_row <= _SHORT_TILE_TOKENS
    tokens = _SHORT_TILE_TOKENS if has_short_rows or is_wide else _TILE_TOKENS
    records = _TILE_RECORDS // 2 if is_wide and device.shared_memory < 128 << 10 else _TILE_RECORDS
    has_tree = views.pointer["parents"] is not None and not form.one_token
    # A fork in shared memory shortens a tree's time, but leaves room for fewer CTAs.
    fork_bytes = 4 * problem.key_dim * problem.value_dim // ctas
    shares_fork = has_tree and fork_bytes <= _FORK_BYTES and leaves_card_idle(views, device)
    lane_channels, launch_bytes = 8 if is_wide else 4, 0
    if has_records or has_tree or (is_wide and not form.one_token):
        vectors = _vectors(views, 1.5 if form.one_token or form.commits else tokens, records, has_tree=has_tree)
        launch_bytes = min(int(vectors * 32 * lane_channels * 4) + shares_fork * fork_bytes, device.shared_memory)
    return Memory(lane_channels, has_short_rows, tokens, records, shares_fork, launch_bytes)


def _vectors(views: Views, tokens: float, records: int, *, has_tree: bool) -> float:
    """A bound on `Shared`, of `csrc/step/shared.cuh`, with inputs of 16 bits."""
    problem, has_norm, has_records = views.problem, *(p is not None for p in views.pointers("norm_weight record_keys"))
    by_channel, has_write_gate = problem.rule != "gdn", problem.rule == "gdn2"
    token = 4 + 3 * by_channel + 2 * has_write_gate + 2 * has_norm + 1.5 * views.has_conv
    token += 1.5 * (problem.conv_width - 1) * (has_tree and views.has_conv and not has_records)  # its ancestors' inputs
    beside = 8 + 9 * views.has_conv + 8 * has_norm + 4 * has_tree + records * (2 + by_channel) * has_records
    return tokens * token + beside
