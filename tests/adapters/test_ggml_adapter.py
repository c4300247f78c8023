"""The llama.cpp drop-in against float64, and against the real libggml where there is one."""

import ctypes
import ctypes.util
import math
import os
from pathlib import Path

import pytest
import torch
from cases import padded_slots
from harness import DECODE_TOLERANCE, assert_close, same_bits
from torch.nn.functional import normalize

import flashdelta as fd
from flashdelta.adapters import ggml

LIBRARY_VARIABLE = "GGML_LIBRARY_DIR"
RULES = pytest.mark.parametrize("rule", ["gdn", "kda"])


def draw(rule="gdn", *, rows=2, tokens=3, heads=(2, 4), size=16, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    keys, values = ((rows, tokens, count) for count in heads)
    x = {
        "q": normalize(torch.randn(*keys, size, generator=generator), dim=-1),
        "k": normalize(torch.randn(*keys, size, generator=generator), dim=-1),
        "v": torch.randn(*values, size, generator=generator),
        "g": -0.1 * torch.rand(*values, 1 if rule == "gdn" else size, generator=generator),
        "beta": torch.rand(*values, 1, generator=generator),
        "state": torch.randn(rows, heads[1], size, size, generator=generator),
    }
    return {name: tensor.to(device) for name, tensor in x.items()}


@pytest.fixture
def draw_here(backend, monkeypatch):
    """`draw` for the back end under test, which the drop-in then uses."""
    monkeypatch.setenv("FLASHDELTA_BACKEND", backend.name)
    size = 128 if backend.device == "cuda" else 16
    return lambda *rule, **shape: draw(*rule, **shape, size=size, device=backend.device)


def exact(q, k, v, g, beta, state):
    """The output, and every token's state, newest first."""
    key_head = torch.arange(v.size(2), device=v.device) % q.size(2)
    inputs = q[:, :, key_head], k[:, :, key_head], v, g.squeeze(3), beta.squeeze(3)
    outputs, states = [], []
    for token in range(q.size(1)):
        out, state = fd.reference(*(t[:, token, None] for t in inputs), state=state, l2norm=False)
        outputs.append(out)
        states.insert(0, state)
    return torch.cat(outputs, dim=1), torch.stack(states)


def check(x, n_snap, **options):
    expected_out, expected_states = exact(**x)
    out, snapshots = ggml.gated_delta_net(*x.values(), n_snap, **options)
    written = min(n_snap, len(expected_states))
    assert snapshots.shape == (n_snap, *x["state"].shape)
    assert_close(out, expected_out, DECODE_TOLERANCE, "out")
    assert_close(snapshots[:written], expected_states[:written], DECODE_TOLERANCE, "snapshots")
    return snapshots


@RULES
@pytest.mark.parametrize(("tokens", "n_snap"), [(1, 1), (3, 2), (2, 5), (2, 70)])
def test_snapshots_are_newest_first_and_the_state_is_kept(draw_here, rule, tokens, n_snap):
    x = draw_here(rule, tokens=tokens)
    before = x["state"].clone()
    assert not check(x, n_snap)[tokens:].any()
    assert same_bits(x["state"], before)


@pytest.mark.heavy
@RULES
@pytest.mark.parametrize(("tokens", "n_snap"), [(64, 1), (65, 1), (65, 64), (65, 65), (150, 3), (150, 130), (70, 90)])
def test_any_length_and_any_number_of_snapshots(draw_here, rule, tokens, n_snap):
    x = draw_here(rule, tokens=tokens)
    before = x["state"].clone()
    assert not check(x, n_snap)[tokens:].any()
    assert same_bits(x["state"], before)


@pytest.mark.parametrize("heads", [(1, 2), (2, 2), (2, 6)])
def test_value_heads_cycle_through_the_key_heads(draw_here, heads):
    check(draw_here(rows=1, tokens=2, heads=heads), 1)


def test_a_strided_cache_receives_the_snapshots_and_nothing_else(draw_here):
    x = draw_here(tokens=3)
    cells = x["state"].new_full((4, 5, *x["state"].shape[1:]), math.nan)
    cache = cells[:, 1:3]
    assert check(x, 4, cache=cache) is cache
    assert same_bits(cache[:3], ggml.gated_delta_net(**x, n_snap=3)[1])
    cache[:3] = math.nan
    assert cells.isnan().all()


@pytest.mark.parametrize("slot", [0, 2])
def test_the_state_may_lie_in_the_cache(draw_here, slot):
    x = draw_here(tokens=3)
    cache = padded_slots(x["state"].expand(3, *x["state"].shape))
    check(x | {"state": cache[slot]}, 3, cache=cache)


def test_no_tokens_give_no_snapshots():
    x = draw(tokens=0)
    out, snapshots = ggml.gated_delta_net(**x, n_snap=2)
    assert out.shape == x["v"].shape
    assert not snapshots.any()


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("q", lambda t: t[0], ValueError),
        ("k", lambda t: t.repeat(1, 2, 1, 1), ValueError),
        ("v", lambda t: t[:, :, :3], ValueError),
        ("v", lambda t: t.repeat(1, 2, 1, 1), ValueError),
        ("g", lambda t: t[..., 0], ValueError),
        ("g", lambda t: t.repeat(1, 1, 1, 2), ValueError),
        ("beta", lambda t: t.repeat(1, 1, 1, 16), ValueError),
        ("state", lambda t: t[:1], ValueError),
        ("state", lambda t: t.mT.contiguous().mT, ValueError),
        ("state", lambda t: t.bfloat16(), TypeError),
        ("state", lambda _: None, TypeError),
        ("n_snap", lambda _: 0, ValueError),
        ("cache", lambda t: t[:1], ValueError),
        ("cache", lambda t: t.half(), TypeError),
        ("cache", lambda t: t[:1].expand_as(t), ValueError),
    ],
)
def test_bad_input_is_named_and_writes_nothing(name, change, error):
    x = draw()
    cache = torch.zeros(2, *x["state"].shape)
    x |= {"n_snap": 2, "cache": cache}
    with pytest.raises(error, match=f"^{name} "):
        ggml.gated_delta_net(**x | {name: change(x[name])})
    assert not cache.any()


class Libggml:
    """Runs the operator on ggml's CPU back end.

    In this version the state has a slot for each snapshot, the first of which is read, and the snapshots fill the last
    slots of the result, oldest first.
    """

    VERSION = "0.12."
    FLOAT32 = 0

    class InitParams(ctypes.Structure):
        _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))

    def __init__(self, base_path, cpu_path):
        base, cpu = ctypes.CDLL(base_path), ctypes.CDLL(cpu_path)
        pointer, integer = ctypes.c_void_p, ctypes.c_int
        if not hasattr(base, "ggml_gated_delta_net"):
            pytest.skip("this libggml has no ggml_gated_delta_net")
        for library, name, result, arguments in (
            (base, "version", ctypes.c_char_p, []),
            (base, "init", pointer, [self.InitParams]),
            (base, "free", None, [pointer]),
            (base, "new_tensor", pointer, [pointer, integer, integer, ctypes.POINTER(ctypes.c_int64)]),
            (base, "get_data", pointer, [pointer]),
            (base, "nbytes", ctypes.c_size_t, [pointer]),
            (base, "gated_delta_net", pointer, [pointer] * 7),
            (base, "new_graph", pointer, [pointer]),
            (base, "build_forward_expand", None, [pointer, pointer]),
            (cpu, "graph_compute_with_ctx", integer, [pointer, pointer, integer]),
        ):
            function = getattr(library, f"ggml_{name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)
        # The operator's arguments differ between versions, and ggml aborts the process on a wrong one.
        if not (version := self.version().decode()).startswith(self.VERSION):
            pytest.skip(f"this test calls libggml {self.VERSION}x (llama.cpp build 9222), and found {version}")

    def run(self, q, k, v, g, beta, state, n_snap):
        """The output, and the snapshots that were written, newest first."""
        context = self.init(self.InitParams(2**28, None, False))
        try:
            slots = state.flatten(1)[:, None].expand(-1, n_snap, -1)
            node = self.gated_delta_net(context, *(self._upload(context, t) for t in (q, k, v, g, beta, slots)))
            graph = self.new_graph(context)
            self.build_forward_expand(graph, node)
            assert self.graph_compute_with_ctx(context, graph, 1) == 0
            result = torch.empty(v.numel() + slots.numel())
            assert self.nbytes(node) == result.nbytes
            ctypes.memmove(result.data_ptr(), self.get_data(node), result.nbytes)
        finally:
            self.free(context)
        out, snapshots = result.split([v.numel(), slots.numel()])
        return out.view(v.shape), snapshots.view(n_snap, *state.shape).flip(0)[: v.size(1)]

    def _upload(self, context, tensor):
        tensor, sizes = tensor.cpu().contiguous(), (ctypes.c_int64 * tensor.ndim)(*reversed(tensor.shape))
        node = self.new_tensor(context, self.FLOAT32, tensor.ndim, sizes)
        ctypes.memmove(self.get_data(node), tensor.data_ptr(), tensor.nbytes)
        return node


@pytest.fixture(scope="module")
def libggml():
    names = "ggml-base", "ggml-cpu"
    if directory := os.environ.get(LIBRARY_VARIABLE):
        return Libggml(*(str(Path(directory, f"lib{name}.so")) for name in names))
    paths = [ctypes.util.find_library(name) for name in names]
    if not all(paths):
        pytest.skip(f"needs llama.cpp's libggml: set {LIBRARY_VARIABLE} to the directory that holds it")
    return Libggml(*paths)


@pytest.mark.heavy
@RULES
@pytest.mark.parametrize("heads", [(2, 2), (2, 6)])
@pytest.mark.parametrize(("tokens", "n_snap"), [(1, 1), (5, 1), (5, 3), (2, 4), (100, 2), (80, 70)])
def test_agrees_with_libggml(libggml, draw_here, rule, heads, tokens, n_snap):
    x = draw_here(rule, tokens=tokens, heads=heads)
    expected_out, expected_snapshots = libggml.run(**x, n_snap=n_snap)
    out, snapshots = ggml.gated_delta_net(**x, n_snap=n_snap)
    assert_close(out.cpu(), expected_out, DECODE_TOLERANCE, "out")
    assert_close(snapshots[:tokens].cpu(), expected_snapshots, DECODE_TOLERANCE, "snapshots")
