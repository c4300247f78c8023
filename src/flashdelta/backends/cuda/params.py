"""Builds a kernel's parameter struct. A field is added together with its value, so C and Python cannot disagree."""

import struct

import torch

from ...spec.operands import OPERANDS
from ..gpu.launch import Pointer
from ..gpu.views import Views

_C_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bool: "bool",
}
_FORMATS = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f32": "f"}


def element_type(views: Views, name: str) -> str:
    """An operand's C type. Code for an absent one must still compile, so it gets a type too."""
    operand, dtype = OPERANDS[name], views.dtype(name)
    if dtype is not None:
        return _C_TYPES[dtype]
    if len(operand.dtypes) == 1:
        return _C_TYPES[operand.dtypes[0]]
    return "Absent" if operand.kind == "rows" else "f32"


class Struct:
    """The body of a C struct, and its contents: `pointers` that each call fills in, and then `values`."""

    def __init__(self, views: Views, stride_type: str = "i64") -> None:
        self.views, self.stride_type = views, stride_type
        self.element_types: dict[str, str] = {}  # of its operands
        self.pointers: list[Pointer | None] = []
        self.inner_bodies: dict[str, str] = {}  # of the structs that it holds, by type
        self._declarations: list[str] = []
        self.format = "@"  # C's own alignment
        self.values: list[float] = []

    @property
    def body(self) -> str:
        return " ".join(self._declarations)

    def add_operands(self, names: str, *, array: str = "") -> None:
        """Pointers to operands, as fields of the same names or as one array. Only a written operand's is not const."""
        operands = names.split()
        self.element_types |= {name: element_type(self.views, name) for name in operands}
        self._add_addresses(*self.views.pointers(names))
        for name in operands[:1] if array else operands:
            const = "" if OPERANDS[name].is_written else "const "
            field = f"{array}[{len(operands)}]" if array else name
            self._declarations.append(f"{const}{self.element_types[name]}* {field};")

    def add_pointer(self, c_type: str, name: str, *pointers: Pointer | None) -> None:
        """A pointer to something that is not an operand, or an array of them."""
        self._add_addresses(*pointers)
        self._declarations.append(f"{c_type}* {name};")

    def add_strides(self, c_type: str, axes: int, names: str, *, array: str = "") -> None:
        """The strides of operands' first axes, as fields `NAME_strides` or as one array. A missing axis has 0."""
        operands = names.split()
        fields = [f"{array}[{len(operands)}]"] if array else [f"{name}_strides" for name in operands]
        self._declarations.append(f"static_assert(sizeof({c_type}) == {axes} * sizeof({self.stride_type}));")
        self._declarations += [f"{c_type} {field};" for field in fields]
        self.format += f"{axes * len(operands)}{_FORMATS[self.stride_type]}"
        for strides in self.views.strides_of(names):
            self.values += (strides.values + (0,) * axes)[:axes]

    def add_numbers(self, c_type: str, /, **values: float) -> None:
        self._declarations += [f"{c_type} {name};" for name in values]
        self.format += f"{len(values)}{_FORMATS[c_type]}"
        self.values += values.values()

    def add_divisors(self, **divisors: int) -> None:
        self._declarations += [f"Divisor {name};" for name in divisors]
        self.format += f"{2 * len(divisors)}I"
        for divisor in divisors.values():
            shift = divisor.bit_length() - 1
            self.values += -(-(2 ** (31 + shift)) // divisor), shift

    def add_struct(self, c_type: str, name: str, inner: "Struct") -> None:
        """A struct of 32-bit numbers, which needs no padding."""
        assert not inner.pointers and struct.calcsize(inner.format) == 4 * len(inner.values)
        self.inner_bodies[c_type] = inner.body
        self._declarations.append(f"{c_type} {name};")
        self.format += inner.format[1:]
        self.values += inner.values

    def _add_addresses(self, *pointers: Pointer | None) -> None:
        assert not self.values, "a launch writes the addresses at the start of the struct"
        self.pointers += pointers
