"""The parts of XLA's foreign function interface (FFI) that the kernel uses.

It is a C interface, which jaxlib declares in `include/xla/ffi/api/c_api.h`. Each struct there starts with its
size and a pointer to extensions. The constants here are the offsets of fields, in 8-byte words.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxnet.kernel.code import BYTES, FLOATS, INT, INTS, Code, Value, Variable

JAXLIBS = ("0.12.",)
"""The releases of jaxlib against which these offsets have been tested."""

_VERSION = 0, 3  # of the FFI: major and minor
_EXTENSION = 1
_API, _CONTEXT, _ARGUMENT_COUNT, _ARGUMENTS, _RESULTS, _ATTRIBUTES = 2, 3, 7, 9, 14, 20  # in a call frame
_BUFFER_DATA, _BUFFER_RANK, _BUFFER_SHAPE = 3, 4, 5
_ARRAY_DATA, _METADATA, _METADATA_VERSION = 2, 3, 3
_CREATE_ERROR, _SCHEDULE, _COUNT_THREADS = 6, 17, 18  # in XLA_FFI_Api
_ABORTED = 10  # an XLA_FFI_Error_Code


def _pointer(structure: Value, word: Any, ir_type: str = INTS) -> Value:
    """Load the pointer that is stored at this word of a struct or an array."""
    return (structure + word).load(ir_type)


class Frame:
    """An `XLA_FFI_CallFrame`: one call's buffers, and its only attribute, which is an array of integers."""

    def __init__(self, pointer: Value) -> None:
        self.pointer, self._code = pointer, pointer.code

    def argument(self, index: Any, ir_type: str = FLOATS) -> Value:
        return _pointer(_pointer(_pointer(self.pointer, _ARGUMENTS), index), _BUFFER_DATA, ir_type)

    def result(self, index: Any, ir_type: str = FLOATS) -> Value:
        return _pointer(_pointer(_pointer(self.pointer, _RESULTS), index), _BUFFER_DATA, ir_type)

    def size(self, index: Any) -> Value:
        """The number of values in an argument."""
        buffer, size = _pointer(_pointer(self.pointer, _ARGUMENTS), index), Variable(self._code.value(1))
        for axis in self._code.range(0, buffer[_BUFFER_RANK]):
            size.value *= _pointer(buffer, _BUFFER_SHAPE)[axis]
        return size.value

    def argument_count(self) -> Value:
        return self.pointer[_ARGUMENT_COUNT]

    def attribute(self) -> Value:
        return _pointer(_pointer(_pointer(self.pointer, _ATTRIBUTES), 0), _ARRAY_DATA)

    def threads(self) -> Value:
        """The size of XLA's thread pool."""
        count = self._code.array(INT, 1)
        count[0] = 1
        self._call_api(_COUNT_THREADS, _pointer(self.pointer, _CONTEXT), count)
        return count[0]

    def schedule(self, function: str, argument: Value) -> None:
        """Queue a call of a function on XLA's thread pool, without waiting for it."""
        pointer = self._code.value(f"@{function}", BYTES)
        self._call_api(_SCHEDULE, _pointer(self.pointer, _CONTEXT), pointer, argument)

    def abort(self, message: Value) -> None:
        """Return an error from the handler, which JAX raises in Python."""
        self._code.returns(self._call_api(_CREATE_ERROR, message, _ABORTED))

    def _call_api(self, function: int, *fields: Any) -> Value:
        """Call a function of `XLA_FFI_Api`, with a struct of its size, no extension, and the fields."""
        request = self._code.array(INT, 2 + len(fields))
        for word, value in enumerate([8 * (2 + len(fields)), 0, *fields]):
            request[word] = value
        return self._code.call(_pointer(_pointer(self.pointer, _API), function), request)


@contextmanager
def handler(code: Code, name: str) -> Iterator[Frame]:
    """Define a function that XLA can call.

    XLA first calls it with a metadata extension, only to ask which version of the FFI it was written for.
    """
    with code.function(name, INTS) as (frame,):
        with code.when(frame[_EXTENSION].differs(0)):
            version = _pointer(_pointer(frame, _EXTENSION), _METADATA) + _METADATA_VERSION
            version[0] = _VERSION[0] + (_VERSION[1] << 32)
            code.returns()
        yield Frame(frame)
