"""A small builder of LLVM IR, used through Python's operators.

Arithmetic on a `Value` computes nothing: it appends an instruction to the `Code`. So a loop over
`code.range(...)` is a loop in the generated program, and any other Python loop is unrolled.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

INT, FLOAT, BOOL = "i64", "float", "i1"
INTS, FLOATS, BYTES = "i64*", "float*", "i8*"
"""LLVM's pointers are untyped. These keep the type of the element, which indexing needs."""


def llvm_type(ir_type: str) -> str:
    """A type as LLVM writes it, in which every pointer is `ptr`."""
    return "ptr" if ir_type.endswith("*") else ir_type


def _operator(instruction: str, ir_type: str | None = None) -> Callable[[Value, Any], Value]:
    def apply(a: Value, b: Any) -> Value:
        return a.code.emit(ir_type or a.ir_type, f"{instruction} {a}, {getattr(b, 'name', b)}")

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A number, vector or pointer in the generated program."""

    code: Code
    ir_type: str
    name: str

    __sub__, __mul__ = _operator("sub"), _operator("mul")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__ = _operator("and"), _operator("or")
    __lt__, __le__ = _operator("icmp slt", BOOL), _operator("icmp sle", BOOL)
    __gt__, __ge__ = _operator("icmp sgt", BOOL), _operator("icmp sge", BOOL)
    equals, differs = _operator("icmp eq", BOOL), _operator("icmp ne", BOOL)

    def __add__(self, other: Any) -> Value:
        if self.ir_type.endswith("*"):
            element, offset = llvm_type(self.ir_type[:-1]), self.code.value(other)
            return self.code.emit(self.ir_type, f"getelementptr {element}, {self}, {offset}")
        return _operator("fadd" if FLOAT in self.ir_type else "add")(self, other)

    def __getitem__(self, index: Any) -> Value:
        return (self + index).load(self.ir_type[:-1])

    def __setitem__(self, index: Any, value: Any) -> None:
        (self + index).store(value)

    def load(self, ir_type: str) -> Value:
        return self.code.emit(ir_type, f"load {llvm_type(ir_type)}, {self}, align 4")

    def store(self, value: Any) -> None:
        self.code.do(f"store {self.code.value(value)}, {self}, align 4")

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known yet: branch with code.when")

    def __str__(self) -> str:
        return f"{llvm_type(self.ir_type)} {self.name}"


class Variable:
    """A mutable value, for loops and branches. It is a stack slot, which LLVM promotes to a register."""

    def __init__(self, first: Value) -> None:
        self._slot = first.code.array(first.ir_type, 1)
        self.value = first

    @property
    def value(self) -> Value:
        return self._slot.load(self._slot.ir_type[:-1])

    @value.setter
    def value(self, new: Value) -> None:
        self._slot.store(new)


class Code:
    """An LLVM module under construction. Its functions are written one at a time."""

    def __init__(self) -> None:
        self._definitions: dict[str, str] = {}
        self._arrays: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def __str__(self) -> str:
        return "\n".join(self._definitions.values())

    @contextmanager
    def function(self, name: str, *ir_types: str) -> Iterator[list[Value]]:
        """Define a function with these argument types. It returns a pointer, which is null by default."""
        arguments = [Value(self, ir_type, f"%argument{index}") for index, ir_type in enumerate(ir_types)]
        self._arrays, self._lines = [], []
        yield arguments
        head = f'define ptr @{name}({", ".join(map(str, arguments))}) nounwind "probe-stack"="inline-asm" {{'
        self._definitions[name] = "\n".join([head, *self._arrays, *self._lines, "ret ptr null }"])

    def call(self, function: str | Value, *arguments: Any, return_type: str = BYTES) -> Value:
        """Call a function pointer, or by name a function of this module, an LLVM intrinsic or one of libc."""
        values = [self.value(argument) for argument in arguments]
        if isinstance(function, str):
            ir_types = ", ".join(llvm_type(value.ir_type) for value in values)
            self._definitions.setdefault(
                function, f"declare {llvm_type(return_type)} @{function}({ir_types})"
            )
            function = Value(self, BYTES, f"@{function}")
        return self.emit(
            return_type, f"call {llvm_type(return_type)} {function.name}({', '.join(map(str, values))})"
        )

    def returns(self, pointer: Value | None = None) -> None:
        """Return from the current function."""
        self.do(f"ret {'ptr null' if pointer is None else pointer}")
        self.do(f"{self._label()}:")

    def value(self, number: Any, ir_type: str = INT) -> Value:
        """A Python number as a constant. A `Value` is returned as it is."""
        return number if isinstance(number, Value) else Value(self, ir_type, str(number))

    def array(self, ir_type: str, size: int) -> Value:
        """Allocate an array on the stack. One of floats is aligned to a cache line."""
        name = f"%{self._label()}"
        self._arrays.append(
            f"{name} = alloca {llvm_type(ir_type)}, i64 {size}" + ", align 64" * (ir_type == FLOAT)
        )
        return Value(self, f"{ir_type}*", name)

    def constants(self, number: float, size: int) -> Value:
        """A read-only array that holds one number throughout."""
        name, values = f"@{self._label()}", ", ".join([f"float {number}"] * size)
        self._definitions[name] = f"{name} = private constant [{size} x float] [{values}], align 64"
        return Value(self, FLOATS, name)

    def select(self, condition: Value, a: Any, b: Any) -> Value:
        return self.emit(self.value(a).ir_type, f"select {condition}, {self.value(a)}, {self.value(b)}")

    def min(self, a: Value, b: Any) -> Value:
        return self.select(a < b, a, b)

    def max(self, a: Value, b: Any) -> Value:
        return self.select(a > b, a, b)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """An `if` in the generated program."""
        inside, after = self._label(), self._label()
        self.do(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
        yield
        self.do(f"br label %{after}\n{after}:")

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        start = self._label()
        self.do(f"br label %{start}\n{start}:")
        with self.when(condition()):
            yield
            self.do(f"br label %{start}\n{self._label()}:")

    def range(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        index = Variable(self.value(start))
        with self.repeat_while(lambda: index.value < stop):
            yield index.value
            index.value += step

    def emit(self, ir_type: str, instruction: str) -> Value:
        """Append an instruction, and return its result."""
        result = Value(self, ir_type, f"%{self._label()}")
        self.do(instruction if ir_type == "void" else f"{result.name} = {instruction}")
        return result

    def do(self, instruction: str) -> None:
        """Append a line of IR as it is."""
        self._lines.append(instruction)

    def _label(self) -> str:
        return f"v{next(self._numbers)}"
