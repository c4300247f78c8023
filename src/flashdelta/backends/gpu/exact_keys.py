"""A prefill rounds its convolution's result to 16 bits. Chunks with beta near 2 need the keys as they were before.

Two reflections are a rotation, and rounded keys would turn the state at another rate: by 20% in 2,000 tokens.
"""

import torch

from .launch import Strides
from .program import Program
from .views import Views


def with_exact_keys(program: Program, views: Views) -> Views:
    """Give a call that may need them `exact_k`, which its convolution fills."""
    problem = views.problem
    is_rounded = (
        problem.options.phase == "prefill" and views.pointer["conv_weight"] and views.dtype("k") != torch.float32
    )
    if not (is_rounded and problem.may_reflect):
        return views
    channels = problem.key_heads * problem.key_dim
    pointer = program.scratch(torch.float32, problem.tokens, channels)
    return views.replaced(exact_k=(pointer, Strides.dense((channels, problem.key_dim), problem.key_dim)))
