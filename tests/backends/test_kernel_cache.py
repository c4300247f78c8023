"""The disk cache of CUDA binaries."""

import contextlib
import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from flashdelta.backends.cuda import nvrtc

KERNEL = 'extern "C" __global__ void fill(int* out) { *out = VALUE; }\n'
MACROS = (("VALUE", "7"),)

# Empty stand-ins for the module's packages spare eight imports of torch.
RACER = f"""
import pathlib, sys, types
names = "flashdelta.backends.cuda", "flashdelta.backends", "flashdelta"
for name, folder in zip(names, pathlib.Path(sys.argv[1]).parents):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [str(folder)]
from flashdelta.backends.cuda.nvrtc import cached_binary
print("ready", flush=True)
sys.stdin.read()
print(cached_binary(sys.argv[2], {MACROS!r}).hex())
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(nvrtc.CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path, cache):
    (tmp_path / "fill.cu").write_text(KERNEL)
    return tmp_path / "fill.cu"


@pytest.fixture
def compiles(monkeypatch):
    seen, compile_source = [], nvrtc.compile_source
    monkeypatch.setattr(nvrtc, "compile_source", lambda *request: seen.append(request) or compile_source(*request))
    return seen


def binary_of(source, macros=MACROS):
    return nvrtc.cached_binary(str(source), macros)


def test_a_compile_needs_no_toolkit_and_is_logged(source, monkeypatch, caplog):
    for name in ("PATH", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.setenv(name, "")
    with caplog.at_level("INFO", "flashdelta"):
        assert binary_of(source) == binary_of(source)
    (message,) = caplog.messages
    assert message.startswith(f"compiling {source}")


def test_a_hit_does_not_compile(source, compiles):
    first = binary_of(source)
    assert first.startswith(b"\x7fELF")
    assert binary_of(source) == first
    assert len(compiles) == 1


def test_other_macros_sources_or_headers_miss(source, compiles, monkeypatch):
    binaries = {binary_of(source), binary_of(source, (("VALUE", "8"),))}
    source.write_text(KERNEL.replace("VALUE", "2 * VALUE"))
    assert len(binaries | {binary_of(source)}) == 3
    monkeypatch.setattr(nvrtc, "_sources_digest", lambda: "edited")
    binary_of(source)
    assert len(compiles) == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[:30],
        lambda entry: entry[:-1],
        lambda entry: entry + b"\0",
        lambda entry: entry[:200] + bytes([entry[200] ^ 1]) + entry[201:],
        lambda entry: entry.replace(b"cubin 1", b"cubin 9", 1),
    ],
    ids=["empty", "cut in the header", "cut at the end", "grown", "one bit", "another format"],
)
def test_a_damaged_entry_is_compiled_again_and_mended(damage, source, cache, compiles):
    binary = binary_of(source)
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [binary_of(source), binary_of(source)] == [binary, binary]
    assert len(compiles) == 2


def test_an_unwritable_directory_warns_and_still_gives_the_binary(source, cache):
    cache.write_text("a file in the way stops root too, as permissions would not")
    with pytest.warns(UserWarning, match=nvrtc.CACHE_VARIABLE):
        assert binary_of(source).startswith(b"\x7fELF")


def test_a_full_disk_warns_leaves_no_part_of_an_entry_and_still_gives_the_binary(source, cache, monkeypatch):
    def write_a_part(path, content):
        path.write_text("a part")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_a_part)
    with pytest.warns(UserWarning, match=f"No space left.*{nvrtc.CACHE_VARIABLE}"):
        assert binary_of(source).startswith(b"\x7fELF")
    assert not list(cache.iterdir())


def test_a_failed_compile_shows_its_log_and_stores_nothing(source, cache):
    with pytest.raises(RuntimeError, match=r"(?s)fill\.cu.*VALUE"):
        binary_of(source, ())
    assert not cache.exists()


def test_eight_processes_that_start_together_leave_one_good_entry(source, cache, compiles):
    command = [sys.executable, "-W", "error::UserWarning", "-c", RACER, nvrtc.__file__, source]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        racers = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(8)]
        assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 8
        for racer in racers:
            racer.stdin.close()
        binaries = [racer.stdout.read().strip() for racer in racers]
    assert [racer.returncode for racer in racers] == [0] * 8
    assert binaries == [binary_of(source).hex()] * 8
    assert not compiles
    assert len(list(cache.iterdir())) == 1
