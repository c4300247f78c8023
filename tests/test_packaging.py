"""What a built wheel holds."""

import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_wheel_has_the_cuda_sources_the_tiles_the_type_marker_and_the_command(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (path,) = builders.WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(path) as wheel:
        names = set(wheel.namelist())
        (entry_points,) = (wheel.read(name).decode() for name in names if name.endswith("/entry_points.txt"))

    sources = {path.relative_to(ROOT / "src").as_posix() for path in ROOT.glob("src/**/*.*")}
    shipped = {name for name in sources if name.endswith((".py", ".cu", ".cuh", ".json", "py.typed"))}
    assert {"flashdelta/py.typed", "flashdelta/backends/cuda/csrc/prefill.cu"} <= shipped
    assert "flashdelta/backends/triton/tiling/tables/sm_90.json" in shipped
    assert {name for name in names if ".dist-info/" not in name} == shipped
    assert "flashdelta = flashdelta.cli:main" in entry_points
