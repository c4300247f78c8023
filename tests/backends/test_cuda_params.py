"""The CUDA kernels' generated parameters, and the shapes that their sources refuse to compile for."""

import ctypes
import struct

import pytest
import torch
from cases import make_case
from compiling import operands_of, views_of
from variants import prefill, step

import flashdelta as fd
from flashdelta.tools.inspection.calls import launches

pytest.importorskip("cuda.bindings")

from flashdelta.backends.cuda import driver, nvrtc
from flashdelta.backends.cuda.params import Struct


@pytest.fixture
def views():
    return views_of("decode", make_case(shape=(2,), dtype=torch.float16))[1]


def test_a_pointer_has_its_operand_s_type_and_is_const_unless_written(views):
    params = Struct(views)
    params.add_operands("q k v", array="vectors")
    params.add_operands("out history accepted marks")
    assert params.body == "const f16* vectors[3]; f16* out; f32* history; const Absent* accepted; i64* marks;"
    assert params.pointers == [*views.pointers("q k v out"), None, None, None]


def test_constants_are_padded_as_c_pads_them(views):
    class Expected(ctypes.Structure):
        _fields_ = (("count", ctypes.c_int32), ("strides", ctypes.c_int64 * 3), ("scale", ctypes.c_float))

    params = Struct(views)
    params.add_numbers("i32", count=-7)
    params.add_strides("Strides", 3, "v")
    params.add_numbers("f32", scale=0.5)
    expected = Expected(-7, (*views.strides["v"].values, 0), 0.5)
    assert struct.pack(params.format, *params.values) == bytes(expected)[: Expected.scale.offset + Expected.scale.size]


def test_a_pointer_cannot_follow_a_constant(views):
    params = Struct(views)
    params.add_numbers("i32", count=1)
    with pytest.raises(AssertionError, match="start of the struct"):
        params.add_operands("q")


@pytest.mark.parametrize(
    ("make", "macro", "value", "reason"),
    [
        (step, "KEY_DIM", 80, "runs of 32 channels"),
        (step, "VALUE_DIM", 256, "a warp holds"),
        (step, "CTAS_PER_HEAD", 3, "each row once"),
        (step, "THREADS", 256, "two rows"),
        (prefill, "KEY_DIM", 192, "as if it were a band"),
        (prefill, "BAND_ROWS", 256, "16 rows of the state"),
        (prefill, "CHUNK", 64, "a token for each lane"),
        (prefill, "THREADS", 384, "a warp for each role"),
    ],
)
def test_another_shape_does_not_compile(make, macro, value, reason):
    steps = launches(*operands_of(make, {}), "sm90", fd.Device.named("sm_90"))
    (launch,) = [launch for launch in steps if isinstance(launch, driver.Launch)]
    with pytest.raises(RuntimeError, match=f"static assertion failed.*{reason}"):
        nvrtc.compile_source(launch.source, tuple((dict(launch.macros) | {macro: str(value)}).items()))
