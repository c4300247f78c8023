"""Microseconds that an eager call of a layer takes to return: plain and bound, and with counts not seen before.

    python benchmarks/host_times.py

The layer is GDN with 16:32 heads, a convolution and a norm. Each figure is a median of single calls.
"""

import functools
import gc
import statistics
import time

import torch

import flashdelta as fd
from flashdelta.tools.checking.cases import TOKEN_INPUTS, make_case
from flashdelta.tools.machine import device_name

COUNTS = 20_000
LAYER = {"heads": (16, 32), "dims": (128, 128), "gates": "initial", "gate_dtype": torch.bfloat16, "conv": 4}
LONGEST_ROW = 600  # the rest of a buffer is padding, which keeps the run short and changes nothing on the host


class Layer:
    def __init__(self) -> None:
        self.case = case = make_case(lengths=[COUNTS + 2], norm="silu", device="cuda", **LAYER)
        self.fixed = {name: case[name] for name in ("state", "gates", "conv")}
        self.out, norm = torch.empty_like(case["norm"].gate), fd.GatedNorm(case["norm"].weight)
        self.bound = {call: fd.bind(call, norm=norm, **self.fixed) for call in (fd.prefill, fd.decode)}

    def call(self, function, tokens: int, *, is_bound: bool = False):
        case, rest = self.case, {"slots": self.case["slots"], "out": self.out[:tokens]}
        inputs, gate = [case[name][:tokens] for name in TOKEN_INPUTS if name in case], case["norm"].gate[:tokens]
        if function is fd.prefill:
            rest["cu_seqlens"] = case["cu_seqlens"].clamp(max=min(tokens, LONGEST_ROW))
        if is_bound:
            return functools.partial(self.bound[function], *inputs, gate=gate, **rest)
        return functools.partial(function, *inputs, norm=fd.GatedNorm(case["norm"].weight, gate), **self.fixed, **rest)


def times(calls) -> list[float]:
    found = []
    for index, call in enumerate(calls):
        if index % 20 == 0:
            torch.cuda.synchronize()  # or a full queue would block the launches
        start = time.perf_counter()
        call()
        found.append((time.perf_counter() - start) * 1e6)
    return found


@torch.inference_mode()
def main() -> None:
    layer = Layer()
    fd.warmup(layer.call(fd.prefill, 64))
    layer.call(fd.prefill, COUNTS + 2)()  # the allocator now has the largest scratch
    print(f"{device_name(torch.device('cuda'))}\n\n| Call | Plain | Bound |\n|-|-:|-:|")
    rows = {"Step": (fd.decode, [1] * 1000)}
    for tokens in (512, 8192):
        rows[f"Prefill of {tokens} tokens"] = fd.prefill, [tokens] * 1000
        rows[f"Prefill of about {tokens}, a new count each time"] = fd.prefill, range(tokens - 400, tokens)
    for name, (function, counts) in rows.items():
        medians = []
        for is_bound in (False, True):
            calls = {count: layer.call(function, count, is_bound=is_bound) for count in counts}
            medians.append(f"{statistics.median(times([calls[count] for count in counts])):.1f}")
        print(f"| {name} | {' | '.join(medians)} |")
    gc.disable()
    print(f"\nThe slowest of {COUNTS} counts: {max(times(layer.call(fd.prefill, 2 + n) for n in range(COUNTS))):.0f}")


if __name__ == "__main__":
    main()
