"""A change to one rule's code must not alter another's unseen."""

import json

import compiling
import pytest
from fingerprints import CALLS, FOLDER, path_of, take

from flashdelta.backends.triton import kernels


@pytest.fixture(scope="module")
def compiler():
    with compiling.compiler() as process:
        yield process


@pytest.mark.parametrize(("kind", "name"), CALLS)
def test_the_generated_code_is_unchanged(compiler, kind, name):
    path = path_of(kind)
    if not path.exists():
        pytest.skip(f"there is no {path.name}")
    golden = json.loads(path.read_text())[name]
    assert take(compiler, kind, name) == golden, "if the change is meant, run `python tests/fingerprints.py`"


@pytest.mark.parametrize("release", ["3.6.0", "3.8.0"])
def test_every_triton_kernel_has_a_fingerprint(release):
    golden = json.loads((FOLDER / f"triton-{release}.json").read_text())
    names = {name.removesuffix("_kernel") for name in vars(kernels) if name.endswith("_kernel")}
    assert set().union(*golden.values()) == names
