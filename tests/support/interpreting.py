"""Makes Triton's interpreter about a third faster, and has it refuse any access outside a launch's tensors."""

import functools

import torch
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder

from flashdelta.support.extents import Extent


@functools.cache
def call_helpers_directly():
    """Each call of a helper patches `triton.language` anew, although for ours the launch has already done so."""
    stock = InterpretedFunction.__call__

    def call(self, *arguments, **keywords):
        is_ours = self.fn.__module__.startswith("flashdelta.")
        return self.rewrite()(*arguments, **keywords) if is_ours else stock(self, *arguments, **keywords)

    InterpretedFunction.__call__ = call


@functools.cache
def check_bounds():
    """A stray load changes no result, so no other check would see it."""
    stock, spans = GridExecutor.__call__, []

    def launch(self, *arguments, **keywords):
        is_ours = self.fn.__module__.startswith("flashdelta.")
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor) and leaf.numel()]
        spans[:] = [range(t.data_ptr(), t.data_ptr() + Extent.of(t).span) for t in tensors if is_ours]
        return stock(self, *arguments, **keywords)

    def checked(access, mask_position):
        def call(self, *arguments):
            addresses = arguments[0].data[arguments[mask_position].data.astype(bool)]
            if spans and addresses.size:
                first, last = int(addresses.min()), int(addresses.max())
                assert any(first in span and last in span for span in spans), "an access lies outside every tensor"
            return access(self, *arguments)

        return call

    GridExecutor.__call__ = launch
    InterpreterBuilder.create_masked_load = checked(InterpreterBuilder.create_masked_load, 1)
    InterpreterBuilder.create_masked_store = checked(InterpreterBuilder.create_masked_store, 2)
