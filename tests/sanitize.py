"""Launches each variant of the CUDA kernels once, on inputs small enough for compute-sanitizer."""

import torch
from variants import CUDA_PREFILLS, CUDA_STEPS, prefill, step

import flashdelta as fd


def calls():
    for options in CUDA_PREFILLS:
        yield prefill(**options, tokens=330, heads=(1, 1), device="cuda")  # enough chunks to go round the ring
    for rule in ("gdn", "kda"):
        yield prefill(rule=rule, tokens=1100, heads=(1, 1), device="cuda")  # split across the card
    for options in CUDA_STEPS:
        yield step(**options | ({"heads": (2, 4)} if options["heads"][0] > 1 else {}), device="cuda")


if __name__ == "__main__":
    for phase, case in calls():
        getattr(fd, phase)(**case, backend="sm90")
        torch.cuda.synchronize()
