"""SIMD: the instruction sets that the kernel supports, and their operations on vectors."""

from collections.abc import Iterable
from typing import NamedTuple

from jaxnet.kernel.code import Code, Value


class Registers(NamedTuple):
    """An instruction set's vector registers, and the sizes of tiles and blocks that suit them.

    Attributes:
        features: the CPU features that it needs, by LLVM's names.
        lanes: the floats in one vector.
        tile_rows, tile_vectors: the largest tile of sums that fits in registers, beside its operands.
        block_floats: the size of a packed block of `b`: a quarter of the L2 cache that processors with
            these instructions have.
        masks_are_free: whether a masked load costs no more than a whole one.
    """

    features: tuple[str, ...]
    lanes: int
    tile_rows: int
    tile_vectors: int
    block_floats: int
    masks_are_free: bool


AVX2 = Registers(("avx2", "fma"), 8, 6, 2, 2**15, masks_are_free=False)
AVX512 = Registers(("avx512f", "avx512vl", "avx512dq", "avx512bw"), 16, 8, 3, 2**16, masks_are_free=True)


class Vectors:
    """Emits instructions on vectors of floats. A `count` masks a load or a store to that many lanes."""

    def __init__(self, code: Code, lanes: int) -> None:
        self.code, self.lanes, self.ir_type = code, lanes, f"<{lanes} x float>"
        self.zero = code.value("zeroinitializer", self.ir_type)

    def load(self, pointer: Value, count: Value | None = None) -> Value:
        if count is None:
            return pointer.load(self.ir_type)
        arguments = pointer, self.code.value(4, "i32"), self._mask(count), self.zero
        return self.code.call(f"llvm.masked.load.v{self.lanes}f32.p0", *arguments, return_type=self.ir_type)

    def store(self, vector: Value, pointer: Value, count: Value | None = None) -> None:
        if count is None:
            return pointer.store(vector)
        arguments = vector, pointer, self.code.value(4, "i32"), self._mask(count)
        self.code.call(f"llvm.masked.store.v{self.lanes}f32.p0", *arguments, return_type="void")

    def broadcast(self, number: Value) -> Value:
        ir_type = f"<{self.lanes} x {number.ir_type}>"
        first = self.code.emit(ir_type, f"insertelement {ir_type} poison, {number}, i32 0")
        return self._shuffled(first, first, [0] * self.lanes)

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        """total + a * b, in inline assembly. LLVM would reorder its own FMA intrinsic and spill registers."""
        instruction = 'asm sideeffect "vfmadd231ps $2, $1, $0", "=v,v,v,0,~{memory}"'
        return self.code.emit(self.ir_type, f"call {self.ir_type} {instruction}({a}, {b}, {total})")

    def maximum(self, vector: Value, lower_bound: Value) -> Value:
        """The larger of the two in each lane. NaN stays NaN."""
        below = self.code.emit(f"<{self.lanes} x i1>", f"fcmp olt {vector}, {lower_bound.name}")
        return self.code.select(below, lower_bound, vector)

    def transposed(self, rows: list[Value]) -> list[Value]:
        """Transpose `lanes` vectors, by interleaving the first half with the second log2(lanes) times."""
        half = self.lanes // 2
        orders = [[start + i // 2 + i % 2 * self.lanes for i in range(self.lanes)] for start in (0, half)]
        for _ in range(self.lanes.bit_length() - 1):
            rows = [self._shuffled(rows[i], rows[i + half], order) for i in range(half) for order in orders]
        return rows

    def _shuffled(self, a: Value, b: Value, order: Iterable[int]) -> Value:
        return self.code.emit(a.ir_type, f"shufflevector {a}, {b}, {self._constant(order)}")

    def _mask(self, count: Value) -> Value:
        counts = self.broadcast(self.code.emit("i32", f"trunc {self.code.min(count, self.lanes)} to i32"))
        lanes = self._constant(range(self.lanes))
        return self.code.emit(f"<{self.lanes} x i1>", f"icmp sgt {counts}, {lanes.name}")

    def _constant(self, numbers: Iterable[int]) -> Value:
        return self.code.value(f"<{', '.join(f'i32 {n}' for n in numbers)}>", f"<{self.lanes} x i32>")
