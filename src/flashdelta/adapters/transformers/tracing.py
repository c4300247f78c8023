"""Tells a call that runs from one that PyTorch records or transforms."""

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.func import debug_unwrap
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import has_torch_function_unary

_ORDINARY = Tensor, torch.nn.Parameter


def is_exporting() -> bool:
    """`patch` has Dynamo evaluate this, because that of torch 2.11 takes every compile for an export."""
    return torch.compiler.is_exporting()


def needs_pytorch_operations(tensor: Tensor) -> bool:
    """Whether a kernel would be missed, or would have no memory to read. torch.compile can hold our operations."""
    if torch.compiler.is_dynamo_compiling():
        return is_exporting()
    return (
        not is_ordinary(tensor)
        or torch.jit.is_tracing()
        or (has_torch_function_unary(tensor) and get_proxy_mode() is not None)  # the first is the cheaper test
        or debug_unwrap(tensor) is not tensor
        or unpack_dual(tensor).tangent is not None
    )


def is_ordinary(tensor: Tensor) -> bool:
    """Not fake (as in an export), sharded, quantised or without storage."""
    return type(tensor) in _ORDINARY and not tensor.is_meta
