"""Every variant of the CUDA kernels is right, and on a card the same on every run.

The emulator takes a sample of those with other shapes, or with `--exhaustive` them all.
"""

import pytest
import torch
from cases import fork
from harness import HALF_TOLERANCE, Backend, Kernel, assert_close, assert_same_bits
from variants import (
    CUDA_PREFILLS,
    CUDA_STEPS,
    SHAPED_PREFILLS,
    SHAPED_STEPS,
    SPLIT,
    give_a_past,
    prefill,
    step,
    variants,
)

from flashdelta.tools.checking.kernel import replay_slack


def pytest_generate_tests(metafunc):
    def chosen(usual, shaped, stride):
        if torch.cuda.is_available():
            return usual + shaped
        return shaped if metafunc.config.getoption("--exhaustive") else shaped[::stride]

    if "prefill_options" in metafunc.fixturenames:
        calls, name = variants(prefill, chosen(CUDA_PREFILLS, SHAPED_PREFILLS, 4)), "prefill_options"
    elif "step_options" in metafunc.fixturenames:
        calls, name = variants(step, chosen(CUDA_STEPS, SHAPED_STEPS, 9)), "step_options"
    else:
        return
    metafunc.parametrize(name, [pytest.param(call.values[1], id=call.id) for call in calls])


def check_every_run(backend, phase, case, slack=0.0):
    kernel = Kernel(backend, phase)
    first = kernel.check(fork(case), tolerance=kernel.tolerance(case) + slack)
    for _ in range(0 if backend.interpreted else 100):
        assert_same_bits(kernel.run(fork(case)), first)
    return first


@pytest.mark.only_on("sm90")
def test_a_prefill(backend, prefill_options):
    sizes = {"tokens": 70, "heads": (1, 2)} if backend.interpreted else {"tokens": 300, "heads": (24, 96)}
    phase, case = prefill(**prefill_options, **sizes, rows=2 if backend.interpreted else 3, device=backend.device)
    out = check_every_run(backend, phase, case).out
    if not backend.interpreted:
        wide = torch.empty_like(out, dtype=torch.float32)
        assert_close(out, Kernel(Backend("triton", "cuda"), phase).run(case, out=wide).out, HALF_TOLERANCE)


@pytest.mark.only_on("sm90")
@pytest.mark.parametrize(
    ("rule", "dims", "log_decay"),
    [("gdn", (96, 192), -1e-3), ("gdn", (64, 256), -0.5), ("kda", (96, 96), -3.0), ("gdn2", (64, 64), -1e-3)],
)
def test_a_prompt_of_another_shape_is_split(backend, rule, dims, log_decay):
    """A head that remembers is cut exactly, and one that forgets is warmed."""
    tokens = (1700 if rule == "gdn" else 900) if backend.interpreted else SPLIT
    phase, case = prefill(rule=rule, dims=dims, tokens=tokens, heads=(1, 1), conv=4, device=backend.device)
    case["g"].fill_(log_decay)
    check_every_run(backend, phase, case)


@pytest.mark.only_on("sm90")
@pytest.mark.parametrize(("rule", "dims"), [("gdn", (96, 192)), ("kda", (64, 96)), ("gdn2", (96, 64))])
def test_a_prompt_of_another_shape_reflects(backend, rule, dims):
    phase, case = prefill(rule=rule, dims=dims, tokens=40, heads=(1, 1), conv=4, device=backend.device)
    case["beta"].fill_(2)
    check_every_run(backend, phase, case)


@pytest.mark.only_on("sm90", "sm80")
def test_a_step(backend, step_options):
    form = step_options["form"].replace("commit", "replay")  # whose check also commits
    phase, case = step(**step_options | {"form": form}, device=backend.device)
    check_every_run(backend, phase, case)
    if give_a_past(case):
        check_every_run(backend, phase, case, replay_slack(case))
