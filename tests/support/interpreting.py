"""Makes Triton's interpreter about a third faster."""

import functools

from triton.runtime.interpreter import InterpretedFunction


@functools.cache
def call_helpers_directly():
    """Each call of a helper patches `triton.language` anew, although for ours the launch has already done so."""
    stock = InterpretedFunction.__call__

    def call(self, *arguments, **keywords):
        is_ours = self.fn.__module__.startswith("flashdelta.")
        return self.rewrite()(*arguments, **keywords) if is_ours else stock(self, *arguments, **keywords)

    InterpretedFunction.__call__ = call
