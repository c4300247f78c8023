"""Today's description of a call, cut down to the parameters that these kernels were compiled with."""

import dataclasses
from collections import namedtuple
from typing import Any, Self

from ...spec.problem import replace
from ..gpu import form, views
from ..gpu.form import Form
from ..gpu.launch import Strides

__all__ = ["Form", "Sizes", "Views"]

_Bundle = namedtuple("_Bundle", (*views.Bundle._fields[:-1], "rows"))  # type: ignore[misc]
_Sizes = namedtuple("_Sizes", form.Sizes._fields[:-2])  # type: ignore[misc]


class Sizes:
    @staticmethod
    def of(described: views.Views) -> Any:
        return _Sizes._make(form.Sizes.of(described)[:-2])


class Views(views.Views):
    @classmethod
    def of(cls, given: views.Views) -> Self:
        problem, names = given.problem, "cu_seqlens slots write_slots has_state"
        if problem.options.allow_neg_eigval:  # the split, and updates in one bf16 part, diverge with beta near 2
            problem = dataclasses.replace(problem, options=replace(problem.options, batch_invariant=True))
        strides = given.strides | {"rows": Strides(tuple(each.values[0] for each in given.strides_of(names)))}
        return cls(problem, given.pointer, strides, given.slot_count, given.snapshot_range, given.key_major)

    def bundle(self, names: str | None = None) -> tuple[Any, Any]:
        pointers, strides = super().bundle(names)
        return _Bundle._make((*pointers[:-1], None)), _Bundle._make((*strides[:-1], self.strides["rows"]))
