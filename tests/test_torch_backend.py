"""What the torch back end promises beyond its results."""

import pytest
import torch
from cases import RULES, make_case
from torch.utils._python_dispatch import TorchDispatchMode

import flashdelta as fd


class Recorder(TorchDispatchMode):
    """Notes the largest tensor that any operator allocates, and the subnormal operands of matrix products."""

    def __init__(self):
        super().__init__()
        self.largest = self.products = self.subnormals = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and operator._schema.returns[0].alias_info is None:
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        if "bmm" in operator.__name__:
            self.products += 1
            self.subnormals += sum(((t != 0) & (t.abs() < torch.finfo(t.dtype).tiny)).sum().item() for t in args)
        return result


def record(phase, case):
    out = torch.empty_like(case["v"])
    with Recorder() as recorder:
        getattr(fd, phase)(**case, out=out, backend="torch")
    return recorder


@pytest.mark.parametrize("geometry", [{"shape": (3, 2)}, {"lengths": [2, 0, 3]}], ids=["batched", "packed"])
@pytest.mark.parametrize("rule", RULES)
def test_no_value_is_read_back_from_a_device(phase, rule, geometry):
    # Meta tensors have no values, so any read raises.
    case = make_case(rule, write_slots=[0, -1, 1], has_state=[True, False, True], **geometry)
    case["state"] = fd.StatePool(case["state"].tensor.to("meta"))
    case = {name: value.to("meta") if isinstance(value, torch.Tensor) else value for name, value in case.items()}
    out, _ = getattr(fd, phase)(**case)
    assert out.is_meta
    assert out.shape == case["v"].shape


@pytest.mark.parametrize("rule", RULES)
def test_scratch_does_not_grow_with_the_prompt(rule):
    short, long = (record("prefill", make_case(rule, lengths=[n], heads=(8, 8), dims=(16, 16))) for n in (512, 2048))
    assert long.largest == short.largest


def test_the_pool_is_never_copied(phase):
    case = make_case(shape=(2, 3), pool_slots=200, slots=[150, -1], state_dtype=torch.bfloat16)
    assert record(phase, case).largest < case["state"].tensor.nbytes / 10


@pytest.mark.parametrize("log_decay", [-1.5, -3, -6, -45, -95])
@pytest.mark.parametrize("rule", RULES)
def test_fast_decays_feed_no_subnormals_to_matrix_products(rule, log_decay):
    case = make_case(rule, lengths=[100])
    case["g"].fill_(log_decay)
    recorder = record("prefill", case)
    assert recorder.products > 0
    assert recorder.subnormals == 0
