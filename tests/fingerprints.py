"""Fingerprints of each kernel's code for sm_90, in `golden/`. Run this file to rewrite those of this Triton."""

import importlib.metadata
import json
from pathlib import Path

from cases import LAYER, RULES
from compiling import SPLIT, compile_case, compile_every_size, compiler
from variants import BF16, UNFUSED, prefill, step

from flashdelta.backends.proved import PROVED

FOLDER = Path(__file__).with_name("golden")
_GATES = {"gdn": "softplus", "kda": "bounded", "gdn2": "softplus"}


def _calls():
    """By back end and name: how to compile it."""
    for rule in RULES:
        usual = {"rule": rule, "gates": _GATES[rule], "gate_dtype": BF16}
        prompt, layer = usual | {"tokens": SPLIT}, LAYER | usual | {"form": "rolling"}
        yield ("triton", f"{rule} prefill"), (compile_case, prefill, prompt)
        yield ("triton", f"{rule} decode"), (compile_case, step, usual)
        yield ("triton", f"{rule} layer-verify"), (compile_case, step, layer)
        yield ("sm90", f"{rule} prefill"), (compile_case, prefill, prompt, "sm90", ["fused_prefill"])
        yield ("sm90", f"{rule} layer-verify"), (compile_case, step, layer, "sm90", ["fused_step"])
    unfused = LAYER | {"form": "table", "fusions": UNFUSED, "state_dtype": BF16, "seeded": True}
    yield ("triton", "gdn unfused verify"), (compile_case, step, unfused)
    yield ("triton", "long prefill"), (compile_every_size, prefill, {}, ["window"])


CALLS = dict(_calls())


def proved_call(backend, name):
    """The same call, for the kernels that automatic dispatch runs."""
    _, make, options, *rest = CALLS[backend, name]
    return make, options, PROVED[backend], *rest[1:]


def path_of(backend):
    """The CUDA kernels' code depends on NVRTC, and its text on Triton's disassembler."""
    import triton  # not as this module loads: a compiler's process loads it too

    name = f"triton-{triton.__version__}"
    if backend == "sm90":
        versions = (d.version for d in importlib.metadata.distributions() if d.name.startswith("nvidia-cuda-nvrtc"))
        name += f"-nvrtc-{next(versions, 'unknown')}"
    return FOLDER / f"{name}.json"


def take(process, backend, name):
    function, *arguments = CALLS[backend, name]
    usages, faults = process.call(function, "sm_90", *arguments)
    assert not faults, "\n".join(faults)
    return {usage.kernel: usage.code.fingerprint for usage in usages}


def rewrite():
    with compiler() as process:
        for backend in ("triton", "sm90"):
            taken = {name: take(process, backend, name) for owner, name in CALLS if owner == backend}
            path_of(backend).write_text(json.dumps(taken, indent=2) + "\n")
            print(f"wrote {path_of(backend)}")


if __name__ == "__main__":
    rewrite()
