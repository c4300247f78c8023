"""The call that a graph must not hold: it may copy a pool, and nothing leads from the copy to its journal.

Importing this imports the compiler, so only a trace does.
"""

import torch

from ..spec.operands import Operands
from ..spec.problem import Options
from .controls import read_controls
from .execute import execute


@torch.compiler.disable(reason="state or checkpoints.pool is a pool that a journal wraps: pass that journal as state")
def run_untraced(x: Operands, options: Options, backend: str, check: bool) -> Operands:
    return execute(x, options, read_controls(backend, check))
