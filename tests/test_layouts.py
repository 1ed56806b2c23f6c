import json
import math

import ml_dtypes
import numpy as np
import pytest
from dumps.helpers import SAMPLES
from hypothesis import given, settings
from hypothesis import strategies as st

from graphcheck import layouts
from graphcheck.layouts import to_device, to_logical

CASES = json.loads((SAMPLES / "layouts" / "index.json").read_text())["cases"]
DTYPES = [np.float16, np.float32, np.int8, np.int64, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_vendor_samples_convert_bit_for_bit_both_ways(case):
    logical, device = (
        np.load(SAMPLES / "layouts" / case["name"] / f"{name}.npy") for name in ("logical", "device")
    )
    blocked = to_device(logical, case["layout"], groups=case["groups"])
    assert (blocked.shape, blocked.dtype, blocked.tobytes()) == (device.shape, device.dtype, device.tobytes())
    back = to_logical(device, case["layout"].lower(), case["logical_shape"], groups=case["groups"])
    assert (back.shape, back.tobytes()) == (logical.shape, logical.tobytes())


@st.composite
def tensors(draw):
    layout = draw(st.sampled_from(layouts.NAMES))
    rank = layouts.rank(layout) or draw(st.integers(1, 4))
    wide = (-1, -2) if layout == "FRACTAL_NZ" else (0, 1)
    shape = [draw(st.integers(0, 3)) or draw(st.integers(0, 3)) for _ in range(rank)]
    for axis in wide[:rank]:
        shape[axis] = draw(st.integers(1, 35))
    groups = draw(st.integers(1, 20)) if layout.startswith("FRACTAL_Z") else 1
    shape[0] = max(shape[0] // groups, 1) * groups
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    bits = np.random.default_rng(0).integers(1, 127, math.prod(shape) * dtype.itemsize, np.uint8)
    return bits.view(dtype).reshape(shape), layout, groups


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(tensors())
def test_round_trip_keeps_every_bit_whatever_the_padding_holds(drawn):
    array, layout, groups = drawn
    device = to_device(array, layout, groups=groups)
    assert device.shape == layouts.device_shape(
        array.shape, layout, layouts.default_c0(layout, array.dtype), groups
    )
    assert layouts.nonzero(device) == array.size
    assert layouts.dirty_padding(device, layout, array.shape, groups) == 0
    device[device == 0] = 1
    assert to_logical(device, layout, array.shape, groups).tobytes() == array.tobytes()
    assert layouts.dirty_padding(device, layout, array.shape, groups) == device.size - array.size


@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "c0", "expected"),
    [
        ((1, 3, 3, 3), "NC1HWC0", "f4", None, (1, 1, 3, 3, 16)),
        ((1, 3, 3, 3), "nc1hwc0", "i1", None, (1, 1, 3, 3, 32)),
        ((1, 9, 3, 3), "NC1HWC0", "f4", 8, (1, 2, 3, 3, 8)),
        ((20,), "NC1HWC0", "f2", None, (1, 2, 1, 1, 16)),
        ((20, 3), "NC1HWC0", "f2", None, (1, 2, 3, 1, 16)),
        ((20,), "FRACTAL_NZ", "f2", None, (2, 1, 16, 16)),
    ],
)
def test_block_follows_the_dtype_and_short_shapes_widen(shape, layout, dtype, c0, expected):
    array = np.arange(math.prod(shape)).astype(dtype).reshape(shape)
    device = to_device(array, layout, c0)
    assert device.shape == expected
    np.testing.assert_array_equal(to_logical(device, layout, shape), array)


def test_strided_arrays_convert_like_contiguous_ones():
    array = np.arange(2 * 20 * 3 * 4, dtype="f4").reshape(2, 20, 3, 4)
    device = to_device(array, "NC1HWC0")
    np.testing.assert_array_equal(to_device(np.asfortranarray(array), "NC1HWC0"), device)
    np.testing.assert_array_equal(to_logical(np.asfortranarray(device), "NC1HWC0", array.shape), array)


def test_a_large_image_comes_back_in_strips():
    array = np.arange(2 * 25 * 150 * 101, dtype="f4").reshape(2, 25, 150, 101)
    assert np.array_equal(to_logical(to_device(array, "NC1HWC0"), "NC1HWC0", array.shape), array)


def test_recover_takes_only_a_shape_that_blocks_to_the_array():
    device = to_device(np.ones((2, 12, 1, 1), "f2"), "NC1HWC0")
    assert layouts.recover(device, "NC1HWC0", (2, 12)).shape == (2, 12)
    batched = np.arange(2 * 5 * 20).reshape(2, 5, 20)
    flat = layouts.recover(to_device(batched, "FRACTAL_NZ"), "FRACTAL_NZ", (10, 20))
    np.testing.assert_array_equal(flat, batched.reshape(10, 20))
    assert layouts.recover(device, "NC1HWC0", (2, 17, 1, 1)) is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: to_device(np.ones((1, 1, 1, 1)), "NC9"), "no layout 'NC9'"),
        (lambda: to_device(np.ones((1, 1)), "NHWC"), "rank 4"),
        (lambda: to_device(np.ones((1, 1, 1, 1)), "NCHWc8", c0=16), "C0 cannot be 16"),
        (lambda: to_device(np.ones((3, 1, 1, 1)), "FRACTAL_Z", groups=2), "2 groups"),
        (lambda: to_logical(np.ones((1, 1, 3, 3, 16)), "NC1HWC0", (1, 17, 3, 3)), "does not have shape"),
    ],
)
def test_a_wrong_call_is_a_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
