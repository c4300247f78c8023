"""Launches every GPU kernel on small inputs, sound and hostile, for compute-sanitizer. Results are checked too.

    python tests/support/sanitize.py --jobs 16  # fills the kernel caches
    compute-sanitizer --tool memcheck --target-processes all --padding 4096 --report-api-errors no \\
        --error-exitcode 1 python tests/support/sanitize.py --jobs 8

Without a card, AddressSanitizer can watch Triton's interpreter and the emulator instead, with alignment checked too:

    TRITON_INTERPRET=1 ASAN_OPTIONS=detect_leaks=0:redzone=512 \\
        LD_PRELOAD="$(g++ -print-file-name=libasan.so) libstdc++.so.6" python tests/support/sanitize.py --device cpu

With `--overrun` either sanitizer must report an error, which shows that it can see one. Neither sees an access that
strays from one of a call's scratch buffers into the next, because they share an allocation.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import emulator
import torch
from cases import LAYER, RULES, fork, make_case, short_id
from variants import (
    BF16,
    CUDA_PREFILLS,
    CUDA_STEPS,
    FP16,
    FP32,
    SHAPED_PREFILLS,
    SHAPED_STEPS,
    UNFUSED,
    give_a_past,
    many_rows,
    mixed,
    prefill,
    step,
)

import flashdelta as fd
from flashdelta.backends.triton import prefill as triton_prefill
from flashdelta.tools.checking.cases import with_wide_indices
from flashdelta.tools.checking.compare import assert_close
from flashdelta.tools.checking.hostile import check_hostile
from flashdelta.tools.checking.kernel import Backend, HostedKernel, Kernel, replay_slack
from flashdelta.tools.checking.mirror import Mirror

BACKENDS = "triton", "sm90", "sm80"
ODD = {"dims": (60, 100), "heads": (2, 4)}  # every tile has masked lanes


class Call(NamedTuple):
    backend: str
    make: Callable
    options: dict

    def __str__(self):
        options = " ".join(f"{name}={short_id(value)}" for name, value in self.options.items())
        return f"{self.backend} {self.make.__name__} {options}"


def wide(**options):
    """A step with int64 indices, and with its side buffer's rows named."""
    phase, case = step(**options)
    if "snapshots" in case:
        case["snapshots"] = replace(case["snapshots"], rows=torch.tensor([1, 0]))
    return phase, with_wide_indices(case)


def routed(**options):
    """A prefill with every index tensor that one can have."""
    phase, case = prefill(rows=2, tokens=70, checkpoint_every=16, write_slots=[0, 1], **options)
    positions = torch.tensor([[2], [45]], dtype=torch.int32)
    return phase, with_wide_indices(case | {"checkpoints": replace(case["checkpoints"], positions=positions)})


def unfused(**options):
    phase, case = step(**options)
    return phase, case | {"fusions": UNFUSED}


def moved(**options):
    """A step over a journal, in which one row is marked to flush and the other reuses its slot. `run` moves them."""
    return step(flush=[True, False], has_state=[True, False], **options)


def windowed(**options):
    """`run` lowers the limit on scratch until it takes several windows."""
    return prefill(**options)


def calls():
    """Slowest first, for the sake of the processes that share them."""
    for backend in BACKENDS:
        for rule in RULES * (backend != "sm80"):
            yield Call(backend, prefill, {"rule": rule, "tokens": 1100, "heads": (1, 1)})  # split across the card
        yield Call(backend, routed, {"rule": "kda", **LAYER})
        yield Call(backend, mixed, {"form": "rolling", **LAYER})
        yield Call(backend, mixed, {"form": "replay", "rule": "kda", **LAYER})
        yield Call(backend, many_rows, {"dims": (128, 128), "heads": (1, 1)})
        yield Call(backend, wide, {"form": "table", **LAYER})
        yield Call(backend, wide, {"form": "replay", "rule": "kda", **LAYER})
        yield Call(backend, wide, {"form": "side", "rule": "gdn2", **LAYER})
        yield Call(backend, wide, {"form": "pages", **LAYER})
        yield Call(backend, wide, {"form": "tuples", "tree": True})
        yield Call(backend, wide, {"form": "tuples", **LAYER})
        yield Call(backend, moved, {"form": "replay", "capacity": 32, **LAYER})
        yield Call(backend, moved, {"form": "deferred", "capacity": 8, "rule": "kda"})
        yield Call(backend, unfused, {"form": "table", **LAYER})
        yield Call(backend, step, {"form": "table", "state_dtype": BF16, "seeded": True})
    yield Call("triton", windowed, {"rule": "kda", "tokens": 150, "rows": 2})
    yield Call("triton", prefill, {"rule": "gdn2", "tokens": 1100, "dims": (60, 100), "heads": (1, 1)})
    yield Call("triton", routed, {"rule": "gdn", "dtype": FP32, "layout": "kv", **ODD})
    yield Call("triton", routed, {"rule": "gdn2", "dtype": FP16, **ODD, **LAYER})
    yield Call("triton", prefill, {"rule": "gdn", "gates": "activated", "conv": 4, **ODD})
    yield Call("triton", unfused, {"form": "side", "tree": True, **ODD, **LAYER})
    for index, form in enumerate(("decode", "table", "rolling", "side", "deferred", "replay")):
        yield Call("triton", step, {"form": form, "rule": RULES[index % 3], **ODD, **LAYER})
    for rule, form in zip(RULES, ("table", "side", "replay"), strict=True):
        yield Call("triton", wide, {"form": form, "rule": rule, "tree": True, "layout": "kv", "conv": 4, **ODD})
        yield Call("triton", step, {"rule": rule, **ODD})
    for dims in ((96, 192), (64, 64)):
        yield Call("sm90", prefill, {"tokens": 1700, "heads": (1, 1), "dims": dims, "conv": 4})
    for options in CUDA_PREFILLS + SHAPED_PREFILLS:  # enough chunks to go round the ring
        yield Call("sm90", prefill, options | {"tokens": 330, "heads": (1, 1)})
    for options, backend in itertools.product(CUDA_STEPS + SHAPED_STEPS, ("sm90", "sm80")):
        smaller = {"heads": (2, 4)} if options.get("heads", (1,))[0] > 2 else {}
        form = options["form"].replace("commit", "replay")  # whose check also commits
        yield Call(backend, step, options | smaller | {"form": form})


def run(call, device, check):
    phase, case = call.make(**call.options)
    kernel = HostedKernel(Backend(call.backend, device), phase)
    # Stochastic rounding errs by up to a whole unit in the last place, where the limits allow for half.
    tolerance = kernel.tolerance(case) + (torch.finfo(BF16).eps / 2 if call.options.get("seeded") else 0)
    limit = 2**18 if call.make is windowed else triton_prefill.PREPARED_LIMIT
    with mock.patch.object(triton_prefill, "PREPARED_LIMIT", limit):
        check(kernel, case, tolerance=tolerance)
    if call.make is moved:
        fork_and_swap(kernel, case)


def fork_and_swap(kernel, case):
    """A step from slots that were copied and exported must give what it does from the sources."""
    case = Mirror(kernel.backend.device).upload(case)
    kernel, journal, slots = Kernel(kernel.backend, kernel.phase), case["state"], case.pop("slots")
    case["has_state"].fill_(True)
    fd.copy_slots(journal, slots, slots + 2)
    fd.import_slots(journal, slots + 4, fd.export_slots(journal, slots))
    expected, *others = (kernel.run(case, slots=slots + offset).out for offset in (0, 2, 4))
    for out in others:
        assert_close(out, expected.double(), torch.finfo(out.dtype).eps, "out")


def check_sound(kernel, case, *, tolerance):
    kernel.check(fork(case), tolerance=tolerance)
    if give_a_past(case):
        kernel.check(case, tolerance=tolerance + replay_slack(case))


def check_spoiled(kernel, case, *, tolerance):
    give_a_past(case)
    check_hostile(kernel, case, tolerance=tolerance)


def passes(call, device, check):
    torch.set_num_threads(1)
    try:
        with emulator.standing_in(device == "cpu"):
            run(call, device, check)
    except Exception as error:
        print(f"FAILED {call}: {error!r}", *getattr(error, "__notes__", ()), flush=True)
        return False
    print(f"ok {call}", flush=True)
    return True


def overrun(backend, device):
    """Decode in a pool whose memory ends 256 bytes early. A caching allocator would hide that."""
    case = make_case(shape=(1,), dims=(128, 128), slots=[2], pool_slots=3, device=device)
    storage = case["state"].tensor.untyped_storage()
    storage.resize_(storage.nbytes() - 256)
    with emulator.standing_in(device == "cpu"):
        return fd.decode(**case, backend=backend).out.isfinite().all().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--jobs", type=int, default=0, help="child processes (default: none)")
    parser.add_argument("--filter", nargs="+", default=[""], help="keep the calls that have any of these, such as sm90")
    parser.add_argument("--sound", action="store_true", help="leave out the hostile indices, for the slower tools")
    parser.add_argument("--overrun", action="store_true", help="make one small overrun, and nothing else")
    args = parser.parse_args()
    # Each tensor gets an allocation of its own, so the sanitizer knows where it ends. torch reads this on first use.
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    refusals = {} if args.device == "cpu" else fd.select_backend("decode", device=args.device).refusals
    backends = [name for name in ("sm90", "sm80", "triton") if name not in refusals]
    function = partial(passes, device=args.device, check=check_sound if args.sound else check_spoiled)
    work = [call for call in calls() if call.backend in backends and any(word in str(call) for word in args.filter)]
    if args.overrun:
        function, work = partial(overrun, device=args.device), backends[:1]

    if args.jobs:
        with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as processes:
            results = list(processes.map(function, work))
    else:
        results = list(map(function, work))
    print(f"{sum(results)} of {len(results)} calls passed")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
