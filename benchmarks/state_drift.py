"""Prints how far a 16-bit state drifts from float64 over thousands of decode steps, by the way it is rounded."""

import argparse

import torch

import flashdelta as fd

SIZE = 128
# Each has a log decay and a write strength.
HEADS = {"no writes": (-1e-4, 0.0), "weak writes": (-1e-4, 0.01), "strong writes": (-1e-4, 0.5), "fast": (-0.05, 0.5)}


def tokens(steps: int, device: str) -> list[torch.Tensor]:
    q, k, v = torch.randn(3, 1, steps, len(HEADS), SIZE, generator=torch.Generator().manual_seed(0))
    g, beta = torch.tensor(list(HEADS.values())).T[:, None, None].expand(-1, 1, steps, -1)
    return [tensor.to(device) for tensor in (q, k, v, g, beta)]


def decoded(inputs: list[torch.Tensor], start: torch.Tensor, *, seeded: bool, capacity: int) -> torch.Tensor:
    seed = torch.tensor(0, device=start.device) if seeded else None
    pool = fd.StatePool(start.clone(), rounding_seed=seed)
    state = fd.Journal(pool, rule="gdn", capacity=capacity) if capacity else pool
    for step in zip(*(tensor.unbind(1) for tensor in inputs), strict=True):
        fd.decode(*step, state=state)
    if capacity:
        fd.commit(state)
    return pool.tensor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4096)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    inputs = tokens(args.steps, args.device)
    start = 0.1 * torch.randn(1, len(HEADS), SIZE, SIZE, generator=torch.Generator().manual_seed(1)).to(args.device)

    print(f"| State | Rounding | {' | '.join(HEADS)} |\n|-|-|{'-:|' * len(HEADS)}")
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        _, exact = fd.reference(*inputs, state=start.to(dtype))
        for seeded, capacity in ((False, 0), (True, 0), (False, 8), (True, 8), (False, 16)):
            state = decoded(inputs, start.to(dtype), seeded=seeded, capacity=capacity)
            errors = (state - exact).norm(dim=(2, 3))[0] / exact.norm(dim=(2, 3))[0]
            rounding = ("Seeded" if seeded else "Default") + (f", journal of {capacity}" if capacity else "")
            print(f"| {name} | {rounding} | {' | '.join(f'{error:.1%}' for error in errors)} |")


if __name__ == "__main__":
    main()
