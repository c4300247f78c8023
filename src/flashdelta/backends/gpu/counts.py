"""Lets one program serve any number of rows and tokens.

Programs are built by ordinary arithmetic on a problem's counts. Given `Count`s in place of ints, that arithmetic is
recorded, along with the outcome of each comparison. The record compiles to a function that gives the grids, arguments
and scratch sizes of another call in a microsecond or two, or `None` if that call would have been built differently.
"""

import math
import operator
from collections.abc import Callable
from typing import Any


class Trace:
    def __init__(self) -> None:
        self._inputs: list[str] = []
        self._lines: list[str] = []
        self._counts: dict[str, Count] = {}  # by expression
        self._names: dict[str, Any] = {"isqrt": math.isqrt}

    def input(self, name: str, value: int) -> Any:
        """The next parameter of the compiled function."""
        self._inputs.append(name)
        return Count(self, name, value)

    def compile(self, result: Any) -> Callable[..., Any]:
        """The function from the inputs to `result`, which is a tuple of counts, constants and such tuples."""
        body = [*dict.fromkeys(self._lines), f"return {self._source(result)}"]
        exec("\n    ".join([f"def numbers({', '.join(self._inputs)}):", *body]), self._names)
        return self._names["numbers"]

    def derive(self, expression: str, value: int) -> "Count":
        if expression not in self._counts:
            count = self._counts[expression] = Count(self, f"n{len(self._counts)}", value)
            self._lines.append(f"{count.name} = {expression}")
        return self._counts[expression]

    def require(self, condition: str, outcome: bool) -> bool:
        self._lines.append(f"if {'not ' * outcome}({condition}): return None")
        return outcome

    def _source(self, value: Any) -> str:
        if isinstance(value, Count):
            return value.name
        if not _has_count(value):
            return self._constant(value)
        items = f"({', '.join(map(self._source, value))},)"
        return items if type(value) is tuple else f"{self._constant(value._make)}({items})"

    def _constant(self, value: Any) -> str:
        self._names[name := f"c{len(self._names)}"] = value
        return name


def _arithmetic(symbol: str, operation: Callable[[int, int], int]) -> tuple[Callable[..., "Count"], ...]:
    """A method, and its reflection."""
    return (
        lambda self, other: _apply(f"{{}} {symbol} {{}}", operation, self, other),
        lambda self, other: _apply(f"{{}} {symbol} {{}}", operation, other, self),
    )


def _comparison(symbol: str, operation: Callable[[int, int], bool]) -> Any:
    def compare(self: "Count", other: "Count | int") -> bool:
        return self.trace.require(f"{self.name} {symbol} {_name(other)}", operation(self.value, _value(other)))

    return compare


class Count:
    """An int that changes from call to call. It is no `int` and has no hash, so no use of it can go unrecorded."""

    __slots__ = ("name", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: int) -> None:
        self.trace, self.name, self.value = trace, name, value

    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """The trace then holds for this value alone."""
        self.trace.require(f"{self.name} == {self.value}", True)
        return self.value


def cdiv(dividend: int, divisor: int) -> int:
    return (dividend + (divisor - 1)) // divisor


def least(first: int, second: int) -> int:
    """`min`, without the comparison that would need another trace for its other outcome."""
    return _apply("{0} if {0} < {1} else {1}", min, first, second)


def most(first: int, second: int) -> int:
    return _apply("{0} if {0} > {1} else {1}", max, first, second)


def isqrt(number: int) -> int:
    return _apply("isqrt({})", math.isqrt, number)


def _apply(template: str, operation: Callable[..., int], *numbers: Any) -> Any:
    value = operation(*map(_value, numbers))
    for number in numbers:
        if isinstance(number, Count):
            return number.trace.derive(template.format(*map(_name, numbers)), value)
    return value


def _value(number: Any) -> Any:
    return number.value if isinstance(number, Count) else number


def _name(number: Count | int) -> str:
    return number.name if isinstance(number, Count) else str(operator.index(number))


def _has_count(value: Any) -> bool:
    return isinstance(value, Count) or (isinstance(value, tuple) and any(map(_has_count, value)))
