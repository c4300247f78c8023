"""A program that fails if Triton cannot compile for a card: `probe.py ARCH WAVE_SIZE`.

Triton's LLVM aborts on some cards that it does not know, so this runs in a process of its own. It imports only Triton.
"""

import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def _multiply_and_sum(tile: tl.tensor) -> None:
    """Products and sums across threads take the instructions that differ between cards."""
    steps = tl.arange(0, 16)
    matrix = tl.load(tile + steps[:, None] * 16 + steps[None, :])
    tl.store(tile + steps, tl.sum(tl.dot(matrix, matrix), 1).to(tl.bfloat16))


if __name__ == "__main__":
    arch, wave_size = sys.argv[1], int(sys.argv[2])
    backend, name = ("hip", arch) if arch.startswith("gfx") else ("cuda", int(arch.removeprefix("sm_")))
    source = ASTSource(_multiply_and_sum, {"tile": "*bf16"})
    triton.compile(source, target=GPUTarget(backend, name, wave_size), options={"enable_fp_fusion": True})
