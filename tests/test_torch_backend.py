"""What the torch back end promises beyond its results."""

import functools

import pytest
import torch
from cases import RULES, make_case
from torch.utils._python_dispatch import TorchDispatchMode

import flashdelta as fd
from flashdelta import plans
from flashdelta.backends import torch as torch_backend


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


SERVING_CALLS = ("checkpoints", "table", "rolling", "side_buffer", "tree", "journal", "deferred")
GEOMETRIES = pytest.mark.parametrize("geometry", [{"shape": (3, 4)}, {"lengths": [4, 0, 3]}], ids=["batched", "packed"])


def serving_call(form, rule, geometry, device="cpu"):
    """A call with a convolution and a norm, and every tensor that it may write."""
    if form == "checkpoints":
        geometry = {"shape": (3, 40)} if "shape" in geometry else {"lengths": [40, 0, 17]}
    case = make_case(rule, pool_slots=16, slots=[1, 5, -1], has_state=[True, False, True], **geometry)
    case = {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in case.items()}
    generator = torch.Generator().manual_seed(1)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device)

    def integers(values):
        return torch.tensor(values).to(device)

    channels, rolling = sum(case[name].shape[-2:].numel() for name in "qkv"), form == "rolling"
    history = normal(16, channels, 6 if rolling else 3)
    pool = fd.StatePool(case["state"].tensor.to(device), history=history, rolling=rolling)
    case["state"], written = pool, [pool.tensor, history]
    case["conv"] = fd.ShortConv(normal(channels, 4), normal(channels))
    case["norm"] = fd.GatedNorm(normal(case["v"].size(-1)), normal(*case["v"].shape))
    if form == "checkpoints":
        case["checkpoints"] = fd.Checkpoints(integers([[8, 9], [10, -1], [11, 12]]))
    elif form in ("table", "rolling", "tree"):
        case["slots"], case["accepted"] = integers([[1, 2, -1, 4], [5, 6, 7, 8], [9, 10, 11, 12]]), integers([2, 1, 4])
    elif form == "side_buffer":
        case["snapshots"] = fd.Snapshots(normal(3, 4, *pool.tensor.shape[1:]), history=normal(3, 4, channels, 3))
        written += [case["snapshots"].states, case["snapshots"].history]
    else:
        case["state"] = journal = fd.Journal(pool, rule=rule, capacity=6)
        case["accepted"] = integers([2, 1, 4])
        written += [journal.records, journal.marks, journal.inputs]
    if form in ("tree", "journal"):
        case["parents"] = integers([[0, 0, 0, 2], [0, -1, 1, 0], [0, 0, 1, 1]])
    call = {"checkpoints": fd.prefill, "deferred": fd.decode}.get(form, fd.verify)
    return functools.partial(call, **case, backend="torch"), written


@GEOMETRIES
@pytest.mark.parametrize("form", SERVING_CALLS)
def test_no_serving_call_reads_a_value_back_from_a_device(form, geometry):
    call, _ = serving_call(form, "gdn2", geometry, "meta")
    assert call()[0].is_meta
    if isinstance(journal := call.keywords["state"], fd.Journal):
        fd.commit(journal)


@GEOMETRIES
@pytest.mark.parametrize("form", SERVING_CALLS)
@pytest.mark.parametrize("rule", RULES)
def test_results_do_not_depend_on_the_schedule(rule, form, geometry, monkeypatch):
    def twice():
        monkeypatch.setattr(plans, "_plans", {})
        call, written = serving_call(form, rule, geometry)
        out = torch.empty_like(call.keywords["v"], dtype=torch.float32)
        call(out=out)
        call(out=out)
        return out, *written

    together = twice()
    monkeypatch.setattr(torch_backend, "_CPU_WINDOW", 1)
    row_by_row = twice()
    monkeypatch.setattr(fd.Device, "of", lambda _: fd.Device(arch="mps"))
    for other in (row_by_row, twice()):
        torch.testing.assert_close(other, together, rtol=1e-4, atol=1e-4)
