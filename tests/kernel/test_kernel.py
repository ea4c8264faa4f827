"""The kernel's machine code against NumPy, on arrays that lie against guard pages."""

import ctypes
import functools
import itertools
import math
import mmap

import numpy as np
import pytest

from jaxnet.kernel import library
from jaxnet.kernel.calls import kernel_call
from jaxnet.kernel.forms import Mapped, Product, operands
from jaxnet.kernel.plan import Axis, Header, LoopNest, plan
from jaxnet.kernel.vectors import AVX2, AVX512
from jaxnet.layers.lowering.direct import Convolution
from jaxnet.layers.windows import Grid

HOST = library.host_registers()
pytestmark = pytest.mark.skipif(HOST is None, reason="the kernel does not run on this platform")


@pytest.fixture(params=[AVX2, AVX512], ids=["avx2", "avx512"])
def registers(request):
    if request.param.lanes > HOST.lanes:
        pytest.skip("the processor lacks these instructions")
    return request.param


def guarded(values, at_end):
    """A copy between two guard pages, right against one of them, so that a stray access crashes."""
    room = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for start in 0, room + mmap.PAGESIZE:
        page = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (room - values.nbytes) * at_end
    array = memory[start : start + values.nbytes].view(values.dtype)
    array[:] = values.ravel()
    return array


def run(registers, loop_nests, a, b, c, vectors=(), rectify=False, shards=1, at_end=True):
    words = plan(loop_nests, (a.size, b.size, c.size), registers, [v.size for v in vectors], rectify)
    arrays = [guarded(array, at_end) for array in (words, a, b, c, *vectors)]
    pointers = [array.ctypes.data for array in arrays] + [None] * (2 - len(vectors))
    types = [ctypes.c_void_p] * 6 + [ctypes.c_int64] * 3
    multiply = ctypes.CFUNCTYPE(None, *types)(library.engine_for(registers).get_function_address("multiply"))
    for index, shard in itertools.product(range(Header(*words[:4]).nests), reversed(range(shards))):
        multiply(*pointers, index, shard, shards)
    return arrays[3].reshape(c.shape).copy()


def normal(rng, shape):
    return rng.standard_normal(shape, np.float32)


def random_nest(rng):
    """Axes of every role, with any strides in a and b, and with gaps between the results."""
    sizes = {role: rng.integers(1, 6, rng.integers(3)).tolist() for role in ("batch", "rows", "depth")}
    sizes["rows" if rng.random() < 0.5 else "depth"].append(int(rng.choice([1, 7, 33, 250, 601])))
    columns = int(rng.choice([1, 3, 8, 16, 17, 40, 48, 64, 100, 800], p=[0.108] * 9 + [0.028]))
    axes, reach = [Axis(columns, (0, int(rng.choice([1, 1, 5, -2, 700])), 1))], columns
    for role in rng.permutation([*sizes]):
        for size in sizes[role]:
            in_a, in_b = rng.choice([1, 1, 2, -3, 17, columns], 2).tolist()
            reach += int(rng.integers(2))
            axes.append(Axis(size, (in_a, in_b * (role != "rows"), reach * (role != "depth"))))
            reach *= size if role != "depth" else 1
    spans = np.array([[(size - 1) * stride for stride in strides] for size, strides in axes])
    starts = -np.minimum(spans, 0).sum(0)
    return LoopNest(tuple(starts.tolist()), tuple(axes), rng.random() < 0.3), np.abs(spans).sum(0) + 1


def view(array, nest, place):
    """A strided view of an array along the nest's axes that move in it, and the indices of those axes."""
    own = [(i, axis.size, axis.strides[place]) for i, axis in enumerate(nest.axes) if axis.strides[place]]
    shape, strides = [size for _, size, _ in own], [stride * array.itemsize for *_, stride in own]
    return np.lib.stride_tricks.as_strided(array[nest.starts[place] :], shape, strides), [i for i, *_ in own]


@pytest.mark.parametrize("seed", range(4))
def test_random_sizes_and_strides(registers, seed):
    rng = np.random.default_rng(seed)
    loop_nests = (random_nest(rng) for _ in itertools.count())
    small = (found for found in loop_nests if math.prod(axis.size for axis in found[0].axes) < 2e6)
    for nest, sizes in itertools.islice(small, 100):
        a, b, c = (normal(rng, size) for size in sizes)
        expected = np.float64(c)
        results, letters = view(expected, nest, 2)
        sums = np.einsum(*view(np.float64(a), nest, 0), *view(np.float64(b), nest, 1), letters)
        results[...] = sums + results * nest.accumulates
        actual = run(registers, [nest], a, b, c)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3, err_msg=str(nest))
        shared = run(registers, [nest], a, b, c, shards=int(rng.integers(2, 9)), at_end=False)
        np.testing.assert_array_equal(shared, actual, err_msg=str(nest))


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(5, 3, 2), (70, 600, 50), (9, 40, 1600), (300, 9, 32)]
)
def test_scale_bias_and_relu_come_after_the_whole_sum(registers, rows, depth, columns):
    rng = np.random.default_rng(0)
    a, b, bias, scale = (normal(rng, shape) for shape in [(rows, depth), (depth, columns), columns, columns])
    a[1, 0] = np.nan
    loop_nests = Product(("mk", "kn", "mn"), (("m", rows), ("k", depth), ("n", columns))).loop_nests(2)
    given, sums = (registers, loop_nests, a, b, np.ones((rows, columns), np.float32)), np.float64(a) @ b
    np.testing.assert_allclose(run(*given, [bias], shards=3), sums + bias, atol=1e-3)
    np.testing.assert_allclose(
        run(*given, [bias, scale], True), np.maximum(sums * scale + bias, 0), atol=1e-3
    )


def random_convolution(rng):
    while True:
        rank = int(rng.integers(1, 4))
        tops = [(30, 8, 5, 4), (9, 5, 4, 3), (5, 4, 3, 3)][rank - 1]
        sizes = (tuple(rng.integers(1, top, rank).tolist()) for top in tops)
        grid = Grid(*sizes, tuple(map(tuple, rng.integers(-1, 5 - rank, (rank, 2)).tolist())))
        if min(grid.outputs) > 0:
            return Convolution(grid, *rng.integers(1, 4, 2).tolist(), *rng.choice([1, 3, 8, 20], 2).tolist())


def by_definition(form, arrays, result):
    """The convolution in NumPy, by a loop over every output position and every tap."""
    arrays = [np.zeros(a.shape) if place == result else np.float64(a) for place, a in enumerate(arrays)]
    x, w, y = (array.reshape(*array.shape[:-1], form.groups, -1) for array in arrays)
    grid, letters = form.grid, ["ngi", "igo", "ngo"]
    subscripts = ",".join(letters[place] for place in operands(result)) + "->" + letters[result]
    for output, tap in itertools.product(np.ndindex(grid.outputs), np.ndindex(grid.window)):
        read = np.multiply(output, grid.stride) + np.multiply(tap, grid.dilation) - np.array(grid.pads)[:, 0]
        if (read >= 0).all() and (read < grid.inputs).all():
            nests = [x[:, *read], w[tap], y[:, *output]]
            nests[result] += np.einsum(subscripts, *(nests[place] for place in operands(result)))
    return arrays[result]


def by_kernel(registers, form, arrays, result):
    call = kernel_call(form, result, registers)
    factors = [arrays[place] for place in operands(result)][:: -1 if call.swapped else 1]
    return run(registers, call.loop_nests, *factors, np.full(call.shape, np.nan, np.float32), shards=2)


@pytest.mark.parametrize("seed", range(3))
def test_random_convolutions_and_their_gradients(registers, seed):
    rng = np.random.default_rng(seed)
    for form in (random_convolution(rng) for _ in range(20)):
        arrays = [normal(rng, shape) for shape in form.shapes]
        for result in range(3):
            actual, expected = by_kernel(registers, form, arrays, result), by_definition(form, arrays, result)
            np.testing.assert_allclose(actual, expected, atol=2e-4, err_msg=f"{form}, {result}")


@pytest.mark.parametrize("mapped", [(True, False, True), (False, True, True), (True, True, True)])
def test_a_mapped_convolution_sums_over_members_for_an_array_that_they_share(registers, mapped):
    rng, inner = np.random.default_rng(0), Convolution(Grid((6,), (3,), (2,), (1,), ((1, 2),)), 2, 1, 3, 5)
    form = Mapped(inner, 4, mapped)
    arrays = [normal(rng, shape) for shape in form.shapes]
    members = [[a[m] if own else a for a, own in zip(arrays, mapped, strict=True)] for m in range(4)]
    for result in range(3):
        join = np.stack if mapped[result] else functools.partial(np.sum, axis=0)
        expected = join([by_definition(inner, member, result) for member in members])
        np.testing.assert_allclose(by_kernel(registers, form, arrays, result), expected, atol=1e-4)


PRODUCT = Axis(4, (3, 0, 5)), Axis(3, (1, 5, 0)), Axis(5, (0, 1, 1))


@pytest.mark.parametrize(
    ("nest", "sizes", "vectors", "message"),
    [
        (LoopNest((0, 0, 0), PRODUCT), (11, 15, 20), (), "0 to 11 do not fit an array of 11"),
        (LoopNest((0, 1, 0), PRODUCT), (12, 15, 20), (), "1 to 15 do not fit"),
        (LoopNest((0, 0, -1), PRODUCT), (12, 15, 20), (), "-1 to 18 do not fit"),
        (LoopNest((1, 0, 0), (Axis(3, (-1, 1, 0)),)), (3, 3, 1), (), "-1 to 1 do not fit"),
        (LoopNest((0, 0, 0), (Axis(4, (3, 0, 4)), *PRODUCT[1:])), (12, 15, 20), (), "each result once"),
        (LoopNest((0, 0, 0), PRODUCT), (12, 15, 20), (5, 4), "do not fit 5 columns"),
    ],
)
def test_an_unsafe_plan_is_refused(nest, sizes, vectors, message):
    with pytest.raises(ValueError, match=message):
        plan([nest], sizes, AVX2, vectors)
