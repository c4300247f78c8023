"""Takes the place of SGLang's scheduler and graph runners, and checks each step against the oracle."""

import contextlib
import functools
import itertools
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import stand_ins
import torch
from models import MAX_REQUESTS, SLOTS
from oracle import Inputs, Oracle
from place import DEVICE
from sglang.srt.layers.attention.linear.utils import pp_spec_stable_rows_enabled
from sglang.srt.layers.radix_linear_attention import _linear_attention_with_output_impl
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.speculative.ragged_verify import RaggedVerifyLayout

from flashdelta.tools.checking.compare import same_bits

GRAPH_TOKENS = 256
SCRATCH = ("intermediate_ssm", "intermediate_ssm_u", "intermediate_ssm_k", "intermediate_ssm_g")

tensor = functools.partial(torch.tensor, device=DEVICE)


@dataclass
class Request:
    row: int
    slot: int
    track_slot: int
    length: int = 0


@contextlib.contextmanager
def serving(model):
    with model.runner() as runner:
        yield Engine(model, runner)


def lifetime(engine, *, graph=False):
    """Two requests through every phase, with tracking."""
    requests = [engine.arrive(), engine.arrive(length=9)]
    engine.extend(requests, [70, 3], track=[64, None], graph=graph)
    engine.decode(requests, track=[False, True], graph=graph, padding=1)
    engine.verify(requests, [3, 0], parents=engine.model.trees, track=[1, -1], graph=graph, padding=1)


class Engine:
    """`backend` runs the next step. It is `ours`, unless a test sets it to `stock`."""

    def __init__(self, model, runner):
        self.model, self.runner, self.layers = model, runner, runner.model
        self.cache = runner.req_to_token_pool.mamba_pool.mamba_cache
        for part in (self.cache.temporal, self.cache.conv[0], *self._scratch()):
            part.copy_(torch.randn(part.shape))
        self.ours, self.stock = model.backend(runner), model.backend(runner, stock=True)
        self.backend = self.ours
        self._rows = (torch.randperm(MAX_REQUESTS) + 1).tolist()
        self._slots = (torch.randperm(SLOTS) + 1).tolist()
        self._graph = None

    def arrive(self, *, length=0, slot=None):
        """With a `length`, the request goes on from whatever its slot holds."""
        request = Request(self._rows.pop(), slot or self._slots.pop(), self._slots.pop(), length)
        self.runner.req_to_token_pool.req_index_to_mamba_index_mapping[request.row] = request.slot
        if self.backend is self.stock and not length:  # its extend relies on the scheduler for this
            self.cache.temporal[:, request.slot] = 0
        return request

    def extend(self, requests, lengths, *, track=None, graph=False, padding=0, spare_tokens=0, mode=ForwardMode.EXTEND):
        """`track` has, for each request, how many of these tokens its tracked state follows, or None."""
        track = track or [None] * len(requests)
        batch = self._extend_batch(mode, requests, lengths, track, padding)
        tokens = GRAPH_TOKENS if graph else sum(lengths) + spare_tokens
        if graph:
            batch = self._replay_extend(batch)
        else:
            self.backend.init_forward_metadata(batch)
        oracle = Oracle(self.model, self.cache, is_exact_step=False)
        for index, layer in enumerate(self.layers):
            x, expected = self._draw(tokens), []
            for request, span, position in zip(requests, _spans(lengths), track, strict=True):
                source = {"slot": request.slot, "resumes": request.length > 0}
                expected.append(oracle.run(index, layer, x, span, **source, write=request.slot))
                if position:
                    oracle.run(index, layer, x, span[:position], **source, write=request.track_slot)
            self._check_output(oracle, self._forward(layer, batch, x, into_buffer=graph), expected)
        self._finish(oracle, requests, lengths)

    def decode(self, requests, *, track=None, graph=False, padding=0, projections=False, relabelled=False):
        """A `relabelled` decode calls itself an extend, as it does when another data-parallel rank has one."""
        rows, track = len(requests) + padding, track or [False] * len(requests)
        batch = self._batch(ForwardMode.DECODE, requests, rows, padding)
        batch.mamba_track_mask = tensor(track + [False] * padding)
        if relabelled:
            batch._original_forward_mode, batch.forward_mode = batch.forward_mode, ForwardMode.EXTEND
            batch.global_num_token_non_padded_cpu = len(requests)
        self._prepare_step(batch, graph, padding)
        oracle = Oracle(self.model, self.cache, is_exact_step=True)
        for index, layer in enumerate(self.layers):
            x, expected = self._draw(rows), []
            normed = self.model.offers_norm and not relabelled
            for token, request in enumerate(requests):
                expected.append(
                    oracle.run(index, layer, x, [token], slot=request.slot, normed=normed, write=request.slot)
                )
                if track[token]:
                    oracle.run(index, layer, x, [token], slot=request.slot, write=request.track_slot)
            self._check_output(oracle, self._forward(layer, batch, x, projections=projections, normed=normed), expected)
        self._finish(oracle, requests, [1] * len(requests))

    def verify(self, requests, keep, *, parents=None, lengths=None, track=None, graph=False, padding=0, spare_tokens=0):
        """SGLang then commits the path to each request's node `keep`, and tracks that to its node `track`."""
        width, normed = self.model.drafts, self.model.offers_norm
        trees, track = parents or [range(-1, width - 1)] * len(requests), track or [-1] * len(requests)
        counts = lengths or [width] * len(requests)
        tokens = sum(counts) + padding * width + spare_tokens
        batch = self._batch(ForwardMode.TARGET_VERIFY, requests, tokens, padding)
        batch.spec_info = SimpleNamespace(draft_token_num=width, **_links(parents))
        if lengths:
            offsets = tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
            batch.ragged_verify_layout = RaggedVerifyLayout(offsets.diff(), tokens, offsets[:-1], offsets, cap=width)
        self._prepare_step(batch, graph, padding)

        oracle, scratch = Oracle(self.model, self.cache, is_exact_step=True), [part.clone() for part in self._scratch()]
        for index, layer in enumerate(self.layers):
            x, expected = self._draw(tokens), []
            for request, span, tree, kept, tracked in zip(requests, _spans(counts), trees, keep, track, strict=True):
                for node in range(len(span)):
                    path = [span[each] for each in _path(tree, node)]
                    write = request.slot if node == kept else None
                    expected.append(
                        oracle.run(index, layer, x, path, slot=request.slot, normed=normed, write=write)[-1:]
                    )
                    if node == tracked:
                        oracle.run(index, layer, x, path, slot=request.slot, write=request.track_slot)
            self._check_output(oracle, self._forward(layer, batch, x, normed=normed), expected)
        assert same_bits(self.cache.temporal, oracle.states), "a verify wrote a state to the pool"
        self._check_scratch(scratch, batch)

        with stand_ins.as_if_on_a_card():
            self.backend.update_mamba_state_after_mtp_verify(
                tensor(keep), batch.mamba_track_indices, tensor(track), None, batch.req_pool_indices
            )
        # SGLang's own convolution writes the windows of padding rows to slot 0.
        lengths = [len(_path(tree, kept)) for tree, kept in zip(trees, keep, strict=True)]
        self._finish(oracle, requests, lengths, first_slot=int(padding and not graph))

    def idle_verify(self, padding):
        """A rank without requests joins the others' verify with padding alone, or with no token at all."""
        tokens = padding * self.model.drafts
        batch = self._batch(ForwardMode.TARGET_VERIFY, [], tokens, padding)
        links = torch.empty(0, self.model.drafts, dtype=torch.int64, device=DEVICE)
        batch.spec_info = SimpleNamespace(
            draft_token_num=self.model.drafts, retrieve_next_token=links, retrieve_next_sibling=links
        )
        self.backend.init_forward_metadata(batch)
        oracle = Oracle(self.model, self.cache, is_exact_step=True)
        for layer in self.layers:
            assert not self._forward(layer, batch, self._draw(tokens)).any()
        oracle.check_pool(first_slot=1)

    def _check_scratch(self, before, batch):
        used = batch.req_pool_indices.tolist() if pp_spec_stable_rows_enabled() else range(batch.batch_size)
        others = [row for row in range(MAX_REQUESTS + 1) if row not in used]
        for now, then in zip(self._scratch(), before, strict=True):
            assert same_bits(now[:, others], then[:, others]), "a verify wrote to another request's scratch"

    def _scratch(self):
        parts = (getattr(self.cache, name, None) for name in SCRATCH)
        windows = getattr(self.cache, "intermediate_conv_window", [])
        return [*(part for part in parts if part is not None), *windows]

    def _batch(self, mode, requests, tokens, padding):
        """Padding rows name request row 0, as SGLang's do."""

        def column(values):
            return tensor([*values, *[0] * padding], dtype=torch.int64)

        lengths, ids = column(request.length for request in requests), tensor([0] * tokens, dtype=torch.int64)
        batch = ForwardBatch(mode, len(lengths), ids, column(request.row for request in requests), lengths, ids, 0)
        batch.positions, batch.seq_lens_cpu = ids, lengths.cpu()
        batch.mamba_track_indices = column(request.track_slot for request in requests)
        return batch

    def _extend_batch(self, mode, requests, lengths, track, padding):
        batch, none = self._batch(mode, requests, sum(lengths), padding), [0] * padding
        batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu = lengths + none, [r.length for r in requests] + none
        batch.extend_seq_lens = tensor(batch.extend_seq_lens_cpu, dtype=torch.int32)
        batch.extend_prefix_lens = tensor(batch.extend_prefix_lens_cpu, dtype=torch.int32)
        batch.extend_start_loc = batch.extend_seq_lens.cumsum(0) - batch.extend_seq_lens
        batch.extend_num_tokens = sum(lengths)
        # The scheduler gives a row's end if the position is its last whole chunk's, and otherwise the position plus 1.
        batch.mamba_track_seqlens_cpu = [
            -1 if position is None else request.length + (length if position == length // 64 * 64 else position + 1)
            for request, length, position in zip(requests, lengths, track, strict=True)
        ] + none
        batch.mamba_prefill_track_mask_cpu = [position is not None for position in track] + [False] * padding
        batch.mamba_track_seqlens = tensor(batch.mamba_track_seqlens_cpu)
        batch.mamba_track_mask = tensor(batch.mamba_prefill_track_mask_cpu)
        return batch

    def _replay_extend(self, batch):
        """Returns the dummy batch of the capture, since that is all that a graph's layers ever see."""
        if self._graph is None:
            dummy = self._extend_batch(ForwardMode.EXTEND, [Request(0, 0, 0)], [GRAPH_TOKENS], [None], 0)
            dummy.global_num_token_non_padded_cpu = GRAPH_TOKENS
            self._graph = dummy, self.backend.init_forward_metadata_for_breakable_cuda_graph_capture(dummy)
            oracle = Oracle(self.model, self.cache, is_exact_step=False)
            self._forward(self.layers[0], dummy, self._draw(GRAPH_TOKENS), into_buffer=True)
            oracle.check_pool()
        dummy, tables = self._graph
        self.backend.prepare_forward_metadata_for_breakable_cuda_graph_replay(tables, batch)
        return dummy

    def _prepare_step(self, batch, graph, padding):
        if graph:
            batch.num_padding = padding
            self.backend.init_forward_metadata_out_graph(batch)
            self.backend.init_forward_metadata_in_graph(batch)
        else:
            self.backend.init_forward_metadata(batch)

    def _draw(self, tokens):
        model = self.model
        values = tokens, model.heads, model.head_dim
        shapes = (tokens, model.channels), values if model.rule == "kda" else values[:2], values[:2], values
        return Inputs(*(torch.randn(shape).to(DEVICE, model.dtype) for shape in shapes))

    def _forward(self, layer, batch, x, *, into_buffer=False, projections=False, normed=False):
        """Passes the inputs as Qwen3.5 does for GDN, and as Kimi-K3 does for KDA."""
        qkvz, ba = torch.cat([x.mixed_qkv, x.output_gate.flatten(1)], dim=1), torch.cat([x.b, x.a.flatten(1)], dim=1)
        if self.model.qwen_gate:
            return self._forward_qwens(layer, batch, torch.cat([qkvz, ba], dim=1), into_buffer)
        mixed_qkv, a, b = qkvz[:, : self.model.channels], ba[:, self.model.heads :], ba[:, : self.model.heads]
        if self.model.rule == "kda":
            a, b = x.a.flatten(1) if batch.logical_forward_mode.is_decode() else x.a.clone()[None], x.b.clone()[None]
        layer._k3_onorm_gate, layer._k3_onorm_consumed = x.output_gate.flatten(1) if normed else None, False
        with forward_context(ForwardContext(attn_backend=self.backend)):
            if into_buffer:
                out = torch.empty_like(x.output_gate)[None]
                _linear_attention_with_output_impl(mixed_qkv, a, b, out, layer, batch)
            elif projections:
                out, z = layer(batch, (qkvz, ba), ba, ba)
                assert same_bits(z, x.output_gate)
            else:
                out = layer(batch, mixed_qkv, a, b)
        assert layer._k3_onorm_consumed == normed
        assert out.shape == (1, *x.output_gate.shape)
        return out

    def _forward_qwens(self, layer, batch, hidden_states, into_buffer):
        def as_in_a_graph(batch, mixed_qkv, a, b):
            out = mixed_qkv.new_empty(1, len(mixed_qkv), *values)
            _linear_attention_with_output_impl(mixed_qkv, a, b, out, layer.attn, batch)
            return out

        values, attend = (self.model.heads, self.model.head_dim), as_in_a_graph if into_buffer else layer.attn.forward
        with (
            forward_context(ForwardContext(attn_backend=self.backend)),
            mock.patch.object(layer.attn, "forward", attend),
        ):
            return layer(hidden_states, batch)[None, :, : layer.attn.v_dim].unflatten(2, values)

    def _check_output(self, oracle, out, expected):
        oracle.check_output(out, torch.cat(expected), has_zero_padding=self.backend is self.ours)

    def _finish(self, oracle, requests, lengths, first_slot=0):
        oracle.check_pool(first_slot=first_slot)
        for request, length in zip(requests, lengths, strict=True):
            request.length += length


def _spans(lengths):
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


def _path(parents, node):
    return [] if node < 0 else [*_path(parents, parents[node]), node]


def _links(trees):
    """Each node's first child and next sibling, which is how SGLang describes a tree."""
    if trees is None:
        return {"retrieve_next_token": None, "retrieve_next_sibling": None}

    def first(tree, parent, after):
        return next((node for node in range(after + 1, len(tree)) if tree[node] == parent), -1)

    children = [[first(tree, node, node) for node in range(len(tree))] for tree in trees]
    siblings = [[first(tree, parent, node) for node, parent in enumerate(tree)] for tree in trees]
    return {"retrieve_next_token": tensor(children), "retrieve_next_sibling": tensor(siblings)}
