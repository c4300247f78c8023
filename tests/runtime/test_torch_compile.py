"""The calls as operations in a graph: they equal eager calls bit for bit, and never copy a pool."""

import copy
import dataclasses
import io
import re

import pytest
import torch
from cases import LAYER, fork, make_case, slot_table, token_inputs, with_checkpoints, with_side_buffer
from harness import DECODE_TOLERANCE, assert_close, assert_same_buffers, same_bits
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import flashdelta as fd
from flashdelta.adapters import fla
from flashdelta.runtime import torch_ops

pytestmark = pytest.mark.slow

WORKSPACE = {"workspace": torch.zeros(64, dtype=torch.uint8)}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad(), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def small(device="cpu", **options):
    """On a card, the sizes that its fastest kernels serve."""
    return make_case(dims=(128, 128) if device == "cuda" else (16, 8), device=device, **options)


def dynamic(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def assert_same_results(first, second):
    for ours, theirs in zip(tree_leaves(first), tree_leaves(second), strict=True):
        assert ours is theirs is None or same_bits(ours, theirs)


def committing():
    case = small(shape=(2, 3), journal=4, **LAYER)
    fd.verify(**case)
    return {"state": case["state"], "slots": case["slots"], "accepted": torch.tensor([2, 3])}


def prefill_over_a_journal():
    case = small(shape=(2, 3), journal=4, pool_slots=6, **LAYER)
    fd.decode(**case)
    prompts = small(lengths=[20, 3], write_slots=[3, 4], **LAYER) | {"state": case["state"]}
    return with_checkpoints(prompts, [[5], [-1]])


def commit(state, **arguments):
    fd.commit(state, **arguments)


CALLS = {
    "prefill_plain": (fd.prefill, lambda: small(rule="kda", lengths=[5, 2], state="tensor", layout="kv")),
    "prefill_journal": (fd.prefill, prefill_over_a_journal),
    "decode": (fd.decode, lambda: small(rule="gdn2", shape=(3,), gates="bounded", conv=3, scale=0.4, check=True)),
    "verify_table": (fd.verify, lambda: small(shape=(2, 3), slots=slot_table(2, 3), pool_slots=7, **LAYER)),
    "verify_side_buffer": (fd.verify, lambda: with_side_buffer(small(lengths=[3, 2], **LAYER, **WORKSPACE), 2, 3)),
    "commit": (commit, committing),
}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.namespace == "flashdelta":
            self.calls.append((operation, copy.deepcopy(arguments)))
        return operation(*arguments, **(keywords or {}))


# The other calls are compared below, on Inductor.
@pytest.mark.parametrize("name", ["prefill_journal", "decode", "verify_side_buffer"])
def test_a_compiled_call_equals_the_eager_one(name):
    call, make = CALLS[name]
    case = make()
    twin = fork(case)
    assert_same_results(dynamic(lambda case: call(**case))(case), call(**twin))
    assert_same_buffers(case, twin)


@pytest.mark.parametrize("name", ["prefill_plain", "decode", "verify_table", "commit"])
def test_each_operation_passes_opcheck(name, monkeypatch):
    call, make = CALLS[name]
    case = make()
    with monkeypatch.context() as patch, Recorder() as recorder:
        patch.setattr(torch_ops, "is_compiling", lambda: not recorder.calls)
        call(**case)
    ((operation, arguments),) = recorder.calls
    assert operation.name() == f"flashdelta::{name.partition('_')[0]}"
    # opcheck compares buffers by value, so it cannot take the NaN of padding or of unwritten results.
    arguments = [a.nan_to_num(0, 0, 0) if isinstance(a, torch.Tensor) else a for a in arguments]
    assert set(torch.library.opcheck(operation, tuple(arguments)).values()) == {"SUCCESS"}


def test_an_eager_call_does_not_go_through_the_dispatcher():
    with Recorder() as recorder:
        for call, make in CALLS.values():
            call(**make())
    assert not recorder.calls


def test_one_graph_serves_every_length_batch_and_pool():
    compiled, stance = dynamic(lambda case: fd.prefill(**case).out), "default"
    for lengths, slots in [([9, 4, 1, 0, 5], 11), ([1, 70], 5), ([16] * 8, 32)]:
        case = small(lengths=lengths, pool_slots=slots, **LAYER)
        twin = fork(case)
        with torch.compiler.set_stance(stance):
            assert same_bits(compiled(case), fd.prefill(**twin).out)
        assert_same_buffers(case, twin)
        stance = "fail_on_recompile"


def paged(case, history_dtype):
    """The case's pool and history in one byte page a slot, as vLLM keeps them, and the pages."""
    states, windows = case["state"].tensor, case["state"].history.mT.to(history_dtype)
    first, last = windows[0].nbytes, windows[0].nbytes + states[0].nbytes
    pages = states.new_full((len(states), last + 256), 255, dtype=torch.uint8)
    history = pages[:, :first].view(history_dtype).view(windows.shape).copy_(windows).mT
    return pages[:, first:last].view(states.dtype).view(states.shape).copy_(states), history, pages


def serve(case, pool):
    """Every operation in turn on one pool, with the argument objects made on the spot."""
    gates = fd.Gates(A_log=case["gates"].A_log, dt_bias=case["gates"].dt_bias)
    norm = fd.GatedNorm(case["norm"].weight, case["norm"].gate, eps=1e-5)
    shared = {"gates": gates, "conv": fd.ShortConv(case["conv"].weight, case["conv"].bias), "norm": norm}
    shared |= token_inputs(case) | {"state": pool}
    return (
        fd.prefill(**shared, slots=case["slots"]).out,
        fd.decode(**shared, slots=case["slots"]).out,
        fd.verify(**shared, slots=case["table"]),
    )


def run_on_inductor(function, *arguments, allocations):
    """Compile and run, and see that the code only allocates the outputs and calls the operations."""
    results, (code,) = run_and_get_code(dynamic(function, "inductor"), *arguments)
    assert len(re.findall(r"= empty_strided_\w+\(", code)) == allocations
    assert not re.search(r"(cpp|triton)_\w*fused|aten\.(clone|copy)", code), "the graph has a kernel of its own"
    return results


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("built", ["outside", "inside"])
def test_inductor_updates_a_paged_pool_where_it_lies(built, device):
    case = small(device, shape=(2, 3), pool_slots=7, table=slot_table(2, 3), **LAYER)
    if built == "outside":
        *views, pages = paged(case, torch.bfloat16)
        *twin_views, twin_pages = paged(case, torch.bfloat16)
        pool, twin = (fd.StatePool(states, history=history) for states, history in (views, twin_views))
        assert pool.history.data_ptr() == views[1].data_ptr()
        results = run_on_inductor(serve, case, pool, allocations=3)
    else:
        shape, window = case["state"].tensor.shape[1:], case["state"].history.mT.shape[1:]

        def pool_in(pages):
            history, states = pages[:, : window.numel()], pages[:, window.numel() + 64 :]
            return fd.StatePool(states.unflatten(1, shape), history=history.unflatten(1, window).mT)

        pages = torch.randn(7, window.numel() + 64 + shape.numel(), device=device)
        twin = pool_in(twin_pages := pages.clone())
        results = run_on_inductor(lambda case, pages: serve(case, pool_in(pages)), case, pages, allocations=3)
    assert_same_results(results, serve(case, twin))
    assert same_bits(pages.view(torch.int32), twin_pages.view(torch.int32))


def test_inductor_updates_a_journal_and_a_pool_of_strided_arguments_where_they_lie():
    def speculate(case, states, history):
        fd.decode(**case | {"state": fd.StatePool(states, history=history)})
        out = fd.verify(**case)
        fd.commit(case["state"], slots=case["slots"], accepted=case["slots"])
        return out

    case = small(shape=(2, 3), journal=4, **LAYER)
    twin = fork(case)
    other, twin_other = (small(shape=(2, 3), seed=1, **LAYER) for _ in range(2))
    out = run_on_inductor(speculate, case, other["state"].tensor, other["state"].history, allocations=1)
    assert same_bits(out, speculate(twin, twin_other["state"].tensor, twin_other["state"].history))
    assert_same_buffers(case, twin)
    assert_same_buffers(other, twin_other)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_view_that_the_compiler_would_copy_is_refused(mode):
    def step(inputs, pages):
        return fd.decode(**inputs, state=fd.StatePool(pages[:, 64:].view(torch.float32).view(2, 2, 8, 16))).out

    with mode(), pytest.raises(RuntimeError, match="state is a view that changes dtype"):
        dynamic(step)(token_inputs(small(shape=(2,))), torch.zeros(2, 64 + 1024, dtype=torch.uint8))


def test_a_bad_compiled_call_names_its_argument_and_touches_nothing():
    case = prefill_over_a_journal()
    case["k"] = case["k"][:-1]
    twin = fork(case)
    with pytest.raises(ValueError, match=r"^k must have shape"):
        dynamic(lambda case: fd.prefill(**case).out, "eager")(case)
    assert_same_buffers(case, twin)


def test_a_pool_made_in_a_graph_has_its_strides_checked():
    case = small(shape=(2,))
    step = dynamic(lambda inputs, states: fd.decode(**inputs, state=fd.StatePool(states)).out, "eager")
    with pytest.raises(ValueError, match="densely"):
        step(token_inputs(case), torch.zeros(2, 2, 8, 32)[..., ::2])


def test_a_compiled_call_refuses_gradients():
    case = small(shape=(2,))
    case["v"].requires_grad_()
    with torch.enable_grad(), pytest.raises(RuntimeError, match="requires gradients"):
        dynamic(lambda case: fd.decode(**case).out)(case)


def test_a_paged_pool_still_views_its_pages_and_a_copy_does_not():
    states, history, pages = paged(small(shape=(2,), **LAYER), torch.bfloat16)
    pool = dataclasses.replace(fd.StatePool(states, history=history), null_zero=True)
    copied = copy.deepcopy(pool)
    pool.history.fill_(99)
    del pool
    assert (history == 99).all() and not (copied.history == 99).any() and (pages[:, -256:] == 255).all()


def test_the_layer_compiles_whole():
    def generate(cache, prompts, drafts, slots):
        outs = [layer(prompts, cache, slots=slots), layer.verify(drafts, cache, slots=slots)]
        return [*outs, layer.decode(drafts[:, 0], cache, slots=slots, accepted=slots)]

    layer = fd.GatedDeltaLayer(24, rule="gdn2", key_heads=1, value_heads=2, key_dim=16, value_dim=8)
    cache, twin = (layer.new_cache(5, journal=4) for _ in range(2))
    arguments = torch.randn(2, 7, 24), torch.randn(2, 3, 24), torch.tensor([3, 1])
    # The compiler may order a projection's sums differently, so bits can differ.
    for ours, theirs in zip(dynamic(generate)(cache, *arguments), generate(twin, *arguments), strict=True):
        assert_close(ours, theirs, DECODE_TOLERANCE)
    assert_close(cache.pool.tensor, twin.pool.tensor, DECODE_TOLERANCE)
    assert torch.equal(cache.marks, twin.marks)


def test_the_fla_drop_ins_compile_whole():
    def run_all(inputs, A_log, **options):
        options |= {"output_final_state": True, "use_gate_in_kernel": True, "A_log": A_log}
        (q, k, v, g, beta), kda, gdn2 = inputs
        return [
            fla.chunk_gdn(q, k, v, g, beta, **options),
            fla.fused_recurrent_gdn(q, k, v, g, beta=beta, **options),
            *(call(*kda, lower_bound=-5.0, **options) for call in (fla.chunk_kda, fla.fused_recurrent_kda)),
            *(call(*gdn2, **options) for call in (fla.chunk_gdn2, fla.fused_recurrent_gdn2)),
        ]

    inputs = [tuple(token_inputs(small(rule=rule, shape=(1, 7))).values()) for rule in ("gdn", "kda", "gdn2")]
    options = {"A_log": torch.randn(2), "initial_state": torch.randn(2, 2, 16, 8), "use_qk_l2norm_in_kernel": True}
    options["cu_seqlens"] = torch.tensor([0, 3, 7])
    assert_same_results(dynamic(run_all, "eager")(inputs, **options), run_all(inputs, **options))


@pytest.mark.gpu
def test_a_compiled_step_allocates_nothing_like_its_pool():
    case = small("cuda", shape=(2,), pool_slots=512, **LAYER)
    states, history, pages = paged(case, torch.bfloat16)
    case["state"] = fd.StatePool(states, history=history)
    step = dynamic(lambda case: fd.decode(**case).out, "inductor")
    step(case)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step(case)
    assert torch.cuda.max_memory_allocated() - before < pages[0].nbytes


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_call_on_a_journal_s_pool_stays_out_of_the_graph(compiler):
    case = small(shape=(2,), journal=4)
    twin = fork(case)
    fd.decode(**case), fd.decode(**twin)
    on_pool = case | {"state": case["state"].pool}
    with pytest.raises(Exception, match="pass that journal as state"):
        dynamic(lambda: fd.decode(**on_pool), compiler)()
    result = torch.compile(lambda: fd.decode(**on_pool), backend=compiler)()
    assert_same_results(result, fd.decode(**twin | {"state": twin["state"].pool}))
    assert result.state is None


def test_a_graph_is_traced_again_once_a_journal_wraps_its_pool():
    case = small(shape=(2,))
    step = torch.compile(lambda: fd.decode(**case), backend="aot_eager")
    step()
    twin, journal = fork(case), fd.Journal(case["state"], rule="gdn")
    fd.decode(**case | {"state": journal}), fd.decode(**twin)
    assert_close(step().out, fd.decode(**twin).out.double(), 2**-8)


def test_a_pool_that_outlives_its_journal_and_a_saved_copy_compile_whole():
    case, saved = small(shape=(2,), journal=4), io.BytesIO()
    pool = case["state"].pool
    torch.save(pool.tensor, saved)
    loaded = fd.StatePool(torch.load(io.BytesIO(saved.getvalue())))
    expected = dynamic(lambda: fd.decode(**case | {"state": loaded}))()
    case["state"] = pool
    assert_same_results(dynamic(lambda: fd.decode(**case))(), expected)
