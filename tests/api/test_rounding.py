"""Rounding of 16-bit states: by default, and with a seed."""

import dataclasses
import math

import pytest
import torch
from cases import fork, make_case, pool_of, slot_table, take_tokens, with_checkpoints, with_side_buffer
from harness import DECODE_TOLERANCE, Kernel, assert_same_buffers, same_bits

import flashdelta as fd
from flashdelta.backends.torch.rounding import dither_all, dither_unmoved

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
SEED = -(2**40) - 12345  # both words matter


def seeded(case, seed=SEED):
    state = case["state"]
    pool = dataclasses.replace(pool_of(state), rounding_seed=torch.tensor(seed, device=case["q"].device))
    return case | {"state": fd.Journal(pool, rule=state.rule) if isinstance(state, fd.Journal) else pool}


def only_decaying(case, log_decay):
    case["g"].fill_(log_decay)
    case["beta"].zero_()
    return case


def drawn(exact, dtype, seed, token=None):
    """What the documented noise makes of `[HV, V, K]` states."""
    return dither_all(exact.float().cpu().mT[None], dtype, torch.tensor(seed), token)[0].mT.to(dtype)


def assert_nearly_all_equal(actual, expected):
    """Kernels differ in the last bit of fp32, which tips one entry in thousands the other way."""
    assert (actual.cpu() != expected).float().mean() < 0.01


@HALVES
@pytest.mark.parametrize("value", [1.0003, -0.99993, 3.1e-6, -2e-8, 41234.5])
def test_an_entry_goes_to_a_neighbour_and_is_right_on_average(dtype, value):
    exact = torch.full((1, 2, 8, 8), value)
    draws = torch.stack([dither_all(exact, dtype, torch.tensor(seed), None) for seed in range(400)])
    low, high = draws.unique().to(dtype)
    assert same_bits(draws.to(dtype).float(), draws)
    assert torch.nextafter(low, high) == high and low < exact.min() < high
    gap = float(high) - float(low)
    assert abs(draws.double().mean() - exact.double().mean()) < 0.01 * gap
    assert (draws.double().mean(0) - exact).abs().max() < 0.12 * gap  # for each entry, too


def test_entries_heads_tokens_and_steps_draw_apart():
    halfway = torch.full((1, 2, 64, 64), 1 + 2**-8)

    def ups(token):
        return torch.stack(
            [dither_all(halfway, torch.bfloat16, torch.tensor(seed), token)[0] > 1 for seed in range(200)]
        )

    own = ups(None)
    pairs = [(own[1:], own[:-1]), (own[:, 0], own[:, 1]), (own, ups(0)), (ups(0), ups(1))]
    pairs += [(own[:, :, 1:], own[:, :, :-1]), (own[..., 1:], own[..., :-1])]
    for first, second in pairs:
        assert abs((first == second).float().mean() - 0.5) < 0.06


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("route", ["decode", "journal", "long_journal", "prefill", "table", "drafts"])
def test_by_default_slow_decay_survives_thousands_of_calls(backend, route):
    phase = {"journal": "decode", "long_journal": "decode", "table": "verify", "drafts": "verify"}.get(route, route)
    options = {"journal": {"journal": 8}, "table": {"slots": [[1]]}, "drafts": {"journal": 1, "accepted": [1]}}
    options["long_journal"] = {"journal": 32}
    kernel = Kernel(backend, phase)
    case = kernel.case(shape=(1, 4096), heads=(1, 1), state_dtype=torch.bfloat16, **options.get(route, {}))
    state = pool_of(only_decaying(case, -1e-4)["state"]).tensor.fill_(1)
    for token in range(4096):
        kernel.call(take_tokens(case, slice(None), slice(token, token + 1)))
    assert state[1].double().mean().item() == pytest.approx(0.66392, rel=0.01)


@pytest.mark.slow
@pytest.mark.heavy
def test_by_default_slow_decay_survives_a_run_of_one_token(kernel):
    case = only_decaying(kernel.case(shape=(1, 1), dims=(128, 128), heads=(1, 1), state_dtype=torch.bfloat16), -1e-4)
    state = case["state"].tensor.fill_(1)
    for _ in range(4096):
        kernel.call(case)
    assert state[1].double().mean().item() == pytest.approx(0.66392, rel=0.01)


@pytest.mark.emulated
@pytest.mark.parametrize("route", ["decode", "commit", "prefill", "checkpoint", "table"])
@pytest.mark.parametrize("kind", ["bf16-vk", "fp16-vk", "bf16-kv"])
def test_by_default_every_store_keeps_a_change_below_half_a_unit(backend, kind, route):
    dtype, layout = torch.bfloat16 if kind.startswith("bf16") else torch.float16, kind[-2:]
    kernel = Kernel(backend, {"commit": "decode", "checkpoint": "prefill", "table": "verify"}.get(route, route))
    options = {"commit": {"journal": 8}, "table": {"slots": [[1, 0]]}}.get(route, {})
    tokens, loss = 16 if route == "checkpoint" else 2, torch.finfo(dtype).eps / 16
    case = kernel.case(shape=(1, tokens), dims=(128, 128), heads=(1, 1), state_dtype=dtype, layout=layout, **options)
    case = only_decaying(with_checkpoints(case, [[0]]) if route == "checkpoint" else case, -loss / tokens)
    pool_of(case["state"]).tensor.fill_(1)
    for trial in (case, twin := fork(case)):
        kernel.run(trial)
        if route == "commit":
            fd.commit(trial["state"], backend=backend.name)
    assert_same_buffers(case, twin)
    state = pool_of(case["state"]).tensor[0 if route in ("checkpoint", "table") else 1].double()
    assert set(state.unique().tolist()) == {1, 1 - 8 * loss}
    assert 1 - state.mean().item() == pytest.approx(loss, rel=0.1)


@pytest.mark.emulated
@pytest.mark.parametrize("rule", ["gdn", "kda"])
@pytest.mark.parametrize("route", ["commit", "decode"])
@HALVES
def test_by_default_a_journal_s_flush_keeps_a_decay_of_a_few_units(decode, dtype, route, rule):
    # To nearest, 1.3 units would be 1 at every flush.
    tokens, loss = 3, 1.3 * torch.finfo(dtype).eps / 2
    case = decode.case(rule, shape=(1, tokens), dims=(128, 128), heads=(1, 1), state_dtype=dtype, journal=4)
    state = only_decaying(case, -loss / tokens)["state"].pool.tensor.fill_(1)[1]
    if rule == "kda":
        case["g"][..., 5::8] *= 2
    decode.run(case)
    if route == "commit":
        fd.commit(case["state"], backend=decode.backend.name)
    else:
        decode.run(case)
        loss *= 2
    losses = 1 - state.double().mean((0, 1)).view(-1, 8).mean(0)
    assert losses.tolist() == pytest.approx([loss * (1 + (rule == "kda" and i == 5)) for i in range(8)], rel=0.05)


@pytest.mark.emulated
@pytest.mark.sampled
@pytest.mark.parametrize("rule", ["gdn", "kda"])
@pytest.mark.parametrize("route", ["decode", "prefill", "long_prefill", "checkpoint", "table", "tree"])
@HALVES
def test_by_default_every_other_store_keeps_a_decay_of_a_few_units(backend, dtype, route, rule):
    kernel = Kernel(backend, {"decode": "decode", "table": "verify", "tree": "verify"}.get(route, "prefill"))
    tokens = {"decode": 1, "long_prefill": 40, "checkpoint": 16}.get(route, 3)
    options = {"table": {"slots": [[1, 2, 0]]}, "tree": {"slots": [[1, 2, 0]], "parents": [[-1, 0, 0]]}}.get(route, {})
    case = kernel.case(rule, shape=(1, tokens), dims=(128, 128), heads=(1, 1), state_dtype=dtype, **options)
    loss = 1.3 * torch.finfo(dtype).eps / 2
    case = with_checkpoints(case, [[0]]) if route == "checkpoint" else case
    states = only_decaying(case, -loss / (2 if route == "tree" else tokens))["state"].tensor.fill_(1)
    if rule == "kda":
        case["g"][..., 5::8] *= 2
    kernel.run(case)
    losses = 1 - states[0 if options or route == "checkpoint" else 1].double().mean((0, 1)).view(-1, 8).mean(0)
    assert losses.tolist() == pytest.approx([loss * (1 + (rule == "kda" and i == 5)) for i in range(8)], rel=0.05)


@pytest.mark.heavy
@pytest.mark.parametrize("log_decay", [-2.5e-3, -3e-3, -8e-3])
def test_by_default_an_unwritten_head_decays_at_its_own_rate(kernel, log_decay):
    case = only_decaying(kernel.case(shape=(1, 1), heads=(1, 1), state_dtype=torch.bfloat16), log_decay)
    state = case["state"].tensor.fill_(1)
    for _ in range(64):
        kernel.call(case)
    assert state[1].double().mean().item() == pytest.approx(math.exp(64 * log_decay), rel=0.005)


@pytest.mark.heavy
def test_by_default_a_split_prompt_keeps_a_change_below_half_a_unit(prefill):
    tokens, loss = 2048, torch.finfo(torch.bfloat16).eps / 16
    case = prefill.case(lengths=[tokens], dims=(128, 128), heads=(1, 1), state_dtype=torch.bfloat16)
    only_decaying(case, -loss / tokens)["state"].tensor.fill_(1)
    assert 1 - prefill.run(case).state[1].double().mean().item() == pytest.approx(loss, rel=0.15)


@pytest.mark.heavy
def test_by_default_so_does_each_checkpoint_of_a_split_prompt(prefill):
    tokens, loss = 2048, torch.finfo(torch.bfloat16).eps / 8
    case = prefill.case(lengths=[tokens], dims=(128, 128), heads=(1, 1), state_dtype=torch.bfloat16, pool_slots=6)
    case = only_decaying(with_checkpoints(case, [[2, 3, 4, 5]], every=tokens // 4), -loss / tokens)
    case["state"].tensor.fill_(1)
    prefill.run(case)
    losses = 1 - case["state"].tensor[2:].double().mean((1, 2, 3))
    assert losses.tolist() == pytest.approx([loss * part / 4 for part in range(1, 5)], rel=0.15)


@pytest.mark.emulated
@pytest.mark.parametrize("log_decay", [-1e-3, -1e-2], ids=["slow", "two_units"])
def test_by_default_every_back_end_dithers_the_same_entries(decode, log_decay):
    case = only_decaying(decode.case(shape=(1,), state_dtype=torch.bfloat16, l2norm=False), log_decay)
    before, key = case["state"].tensor[1:2].mT.cpu().clone(), case["k"].cpu().expand(-1, case["v"].size(1), -1)
    exact = (before.double() * math.exp(log_decay)).float()
    expected = dither_unmoved(exact, before, key, torch.tensor(log_decay / math.log(2))).to(torch.bfloat16)
    assert not same_bits(expected, exact.to(torch.bfloat16))
    assert_nearly_all_equal(decode.run(case).state[1:2].mT, expected)


@pytest.mark.only_on("triton", "sm90", "sm80")
def test_by_default_a_gpu_step_rounds_a_fast_head_to_nearest(decode):
    case = only_decaying(decode.case(shape=(1,), state_dtype=torch.bfloat16, l2norm=False), -0.1)
    nearest = (case["state"].tensor[1].cpu().double() * math.exp(-0.1)).to(torch.bfloat16)
    assert_nearly_all_equal(decode.run(case).state[1], nearest)


@pytest.mark.slow
@pytest.mark.heavy
@HALVES
def test_with_a_seed_slow_decay_survives_thousands_of_steps(decode, dtype):
    case = only_decaying(decode.case(shape=(1,), heads=(1, 1), state_dtype=dtype), -1e-4)
    case["state"].tensor.fill_(1)
    case = seeded(case)
    for _ in range(4096):
        decode.call(case)
    state = case["state"].tensor[1].double()
    assert state.mean().item() == pytest.approx(0.66392, abs=0.005)
    assert state.std() < {torch.bfloat16: 0.035, torch.float16: 0.012}[dtype]
    assert case["state"].rounding_seed == SEED + 4096


@pytest.mark.emulated
@pytest.mark.parametrize(("dtype", "layout"), [(torch.bfloat16, "vk"), (torch.float16, "vk"), (torch.bfloat16, "kv")])
def test_every_back_end_draws_the_same_noise(decode, dtype, layout):
    case = decode.case(shape=(3,), heads=(1, 2), state_dtype=dtype, layout=layout, slots=[3, -1, 1])
    case = seeded(only_decaying(case, -0.01))
    pool = case["state"].tensor if layout == "vk" else case["state"].tensor.mT
    pool[3] *= 1e-4  # subnormal in fp16
    before = pool.clone()
    decode.run(case)
    for slot in (1, 3):
        assert_nearly_all_equal(pool[slot], drawn(before[slot].double() * math.exp(-0.01), dtype, SEED))
    assert same_bits(pool[[0, 2, 4]], before[[0, 2, 4]])
    assert case["state"].rounding_seed == SEED + 1


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_each_snapshot_draws_its_own_noise_fused_or_not(verify, dtype):
    case = verify.case(shape=(1, 3), state_dtype=dtype, slots=slot_table(1, 3), pool_slots=5)
    case = seeded(only_decaying(case, -0.01))
    twin, start = fork(case), case["state"].tensor[3].double()
    verify.run(case)
    for token, slot in enumerate([3, 2, 1]):
        expected = drawn(start * math.exp(-0.01 * (token + 1)), dtype, SEED, token)
        assert_nearly_all_equal(case["state"].tensor[slot], expected)
    verify.run(twin, fusions=fd.Fusions(snapshots=False))
    assert_same_buffers(case, twin)


def test_an_fp32_side_buffer_is_not_rounded(verify):
    case = seeded(verify.case(shape=(1, 2), state_dtype=torch.bfloat16))
    verify.check(with_side_buffer(case, 1, 2, dtype=torch.float32), tolerance=DECODE_TOLERANCE)


@pytest.mark.parametrize("flush", ["commit", "prefill"])
def test_a_journal_is_rounded_when_it_is_committed(decode, flush):
    case = seeded(only_decaying(decode.case(shape=(1, 2), state_dtype=torch.bfloat16, journal=8), -0.01))
    journal = case["state"]
    start = journal.pool.tensor[1].double()
    decode.run(case)
    if flush == "commit":
        fd.commit(journal, backend=decode.backend.name)
    else:
        decode.switch("prefill").run(take_tokens(case, slice(None), slice(0)))
    assert_nearly_all_equal(journal.pool.tensor[1], drawn(start * math.exp(-0.02), torch.bfloat16, SEED + 1))


@HALVES
def test_what_the_dtype_holds_is_kept(dtype):
    limits = torch.finfo(dtype)
    values = [0.0, -0.0, 1.0, -2.0, limits.max, limits.tiny, limits.tiny * limits.eps, math.inf, -math.inf]
    exact = torch.tensor(values).expand(1, 4, 32, -1).contiguous()
    assert same_bits(dither_all(exact, dtype, torch.tensor(1), None), exact)
    widest_nan = torch.full((1, 1, 8, 8), 2**31 - 1, dtype=torch.int32).view(torch.float32)  # a GPU's own
    assert dither_all(widest_nan, dtype, torch.tensor(1), None).isnan().all()


@pytest.mark.emulated
@pytest.mark.parametrize("prepare", [dict, seeded], ids=["default", "seeded"])
def test_a_nan_stays_one(kernel, prepare):
    case = prepare(kernel.case(shape=(1, 1), state_dtype=torch.bfloat16, heads=(1, 2)))
    case["k"].fill_(math.nan)
    case["state"].tensor[1, 0].view(torch.int16).fill_(0x7FFF)
    assert kernel.run(case).state[1].isnan().all()


def test_prefill_ignores_the_seed(prefill):
    case = prefill.case(lengths=[20], state_dtype=torch.bfloat16)
    twin = seeded(fork(case))
    assert same_bits(prefill.run(case).state, prefill.run(twin).state)
    assert twin["state"].rounding_seed == SEED


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_new_noise(decode):
    case = seeded(decode.case(shape=(2,), state_dtype=torch.bfloat16))
    eager, graph = fork(case), torch.cuda.CUDAGraph()
    for _ in range(5):
        decode.call(eager)
    with torch.cuda.graph(graph):
        decode.call(case)
    for _ in range(5):
        graph.replay()
    assert_same_buffers(case, eager)
    assert case["state"].rounding_seed == SEED + 5


def test_a_compiled_step_advances_the_seed():
    case = seeded(make_case(shape=(2,), state_dtype=torch.bfloat16))
    eager, step = fork(case), torch.compile(lambda case: fd.decode(**case), fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        for _ in range(2):
            step(case)
            fd.decode(**eager)
    assert_same_buffers(case, eager)
    assert case["state"].rounding_seed == SEED + 2


def test_new_pools_take_an_integer():
    layer = fd.GatedDeltaLayer(8, key_heads=1, key_dim=4, value_dim=4)
    assert layer.new_cache(2, dtype=torch.float16, rounding_seed=7).rounding_seed == 7
    assert fd.StatePool.zeros(2, 1, key_dim=4, value_dim=4, dtype=torch.bfloat16, rounding_seed=0).rounding_seed == 0
    with pytest.raises(ValueError, match="rounding_seed must be an integer"):
        layer.new_cache(2, dtype=torch.float16, rounding_seed=2**63)


@pytest.mark.parametrize(
    ("dtype", "seed", "error"),
    [
        (torch.bfloat16, 3, TypeError),
        (torch.bfloat16, torch.tensor(3, dtype=torch.int32), TypeError),
        (torch.bfloat16, torch.tensor([3, 4]), TypeError),
        (torch.float32, torch.tensor(3), ValueError),
    ],
)
def test_a_bad_seed_is_refused(dtype, seed, error):
    with pytest.raises(error, match="rounding_seed"):
        fd.StatePool(torch.zeros(2, 1, 4, 4, dtype=dtype), rounding_seed=seed)
