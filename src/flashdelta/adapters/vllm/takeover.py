"""What the replacements of vLLM's layers share: the choice to take a layer over, and the run of a batch."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import vllm
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from ...runtime.dispatch import select_backend
from ...spec.fusions import MAX_CONV_WIDTH
from ...spec.pool import FLOAT_DTYPES
from ...spec.problem import MAX_DRAFTS, MAX_KEY_DIM, MAX_VALUE_DIM, Phase
from ..engine import Core, Tokens
from ..packed import split_qkv
from .batch import run_batch
from .core import Parts, core_of
from .plugin import LOGGER, is_known_release, say_left_alone
from .probe import probe_when_loaded
from .stock_warm_ups import holding_warm_ups
from .warm_up import warm_up

_log = init_logger(LOGGER)


class Takeover:
    """The first base of a replacement. The last, vLLM's layer, keeps its weights, projections and cache.

    A replacement differs from vLLM's layer only in its methods, so setting `__class__` turns one into the other.
    """

    stock: ClassVar[Any]
    _serves_replay: ClassVar[bool] = False

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        ours, stock = type(self), self.stock
        self.__class__ = stock
        if not is_known_release():
            stock.__init__(self, *args, **kwargs)
            _log.info_once("flashdelta does not know vLLM %s, and will probe %s", vllm.__version__, stock.__name__)
            probe_when_loaded(self, ours)
            return
        with holding_warm_ups(stock) as warm_ups:
            stock.__init__(self, *args, **kwargs)
        self.__class__ = ours
        if refusal := self._refusal():
            self.__class__ = stock
            say_left_alone(stock.__name__, refusal)
            for ask_for_warm_up in warm_ups:
                ask_for_warm_up()
            return
        self._replace_stock_setup()
        self._take_over(get_current_vllm_config(), "vLLM's own kernels for them are not compiled, even if it names one")

    def _parts(self) -> Parts:
        raise NotImplementedError

    def _refusal(self) -> str | None:
        (*_, value_dim, key_dim), dtypes = self.get_state_shape()[1], self.get_state_dtype()
        if key_dim > MAX_KEY_DIM or value_dim > MAX_VALUE_DIM:
            return f"its heads are larger than {MAX_KEY_DIM} x {MAX_VALUE_DIM}"
        if dtypes[1] not in FLOAT_DTYPES:
            return f"its states are {dtypes[1]}"
        if not 2 <= self._parts().convs[0].weight.size(-1) <= MAX_CONV_WIDTH:
            return f"its convolution's width is not from 2 to {MAX_CONV_WIDTH}"
        if self.num_spec >= MAX_DRAFTS:
            return f"it speculates on more than {MAX_DRAFTS - 1} tokens"
        if self.cache_config.use_replayssm and not (self._serves_replay and len(dtypes) > 2):
            return "with --use-replayssm its pages have no rings of records"
        return None

    def _replace_stock_setup(self) -> None:
        """Change what the layer set up for vLLM's kernels. Only a known release is trusted with this."""

    def _start(self) -> None:
        """Get ready to serve, on any release."""

    def _take_over(self, vllm_config: Any, assurance: str) -> None:
        self._max_rows, self._warm_tokens = vllm_config.scheduler_config.max_num_seqs, 0
        self._start()
        _log.info_once("flashdelta runs the prefill, decode and drafts of %s; %s", self.stock.__name__, assurance)

    def _run(self, x: Tokens) -> None:
        batches = get_forward_context().attn_metadata
        batch = batches.get(self.prefix) if isinstance(batches, dict) else None
        if batch is not None:
            self._run_on(self.kv_cache, x, batch)
            return
        # Other dummy runs have no metadata either, but the profiling pass is the longest.
        if len(x.out) > self._warm_tokens:
            self._warm_up(x)
            self._warm_tokens = len(x.out)
        x.out.zero_()

    def _run_on(self, cache: Sequence[Tensor], x: Tokens, batch: Any) -> None:
        invariant, channels_first = envs.VLLM_BATCH_INVARIANT, is_conv_state_dim_first()
        core = core_of(self._parts(), cache, channels_first=channels_first, batch_invariant=invariant)
        self._run_batch(core, x, batch, cache)

    def _run_batch(self, core: Core, x: Tokens, batch: Any, cache: Sequence[Tensor]) -> None:
        run_batch(core, x, batch)

    def _warm_up(self, x: Tokens) -> None:
        parts = zip(self.get_state_shape(), self.get_state_dtype(), strict=True)
        one_slot = [torch.zeros(1, *shape, dtype=dtype, device=x.out.device) for shape, dtype in parts]
        run, saves = functools.partial(self._run_on, one_slot), self.cache_config.enable_prefix_caching
        warm_up(run, x, max_rows=self._max_rows, num_spec=self.num_spec, saves_checkpoints=saves)
        self._say_ready(*split_qkv(x.mixed_qkv, one_slot[1])[1:], fuses_norm=x.output_gate is not None)

    def _say_ready(self, k: Tensor, v: Tensor, *, fuses_norm: bool) -> None:
        def backend(phase: Phase) -> str:
            return select_backend(phase, device=k.device, dtype=k.dtype, key_dim=k.size(2), value_dim=v.size(2)).backend

        message = "flashdelta is ready for %s: prompts on its %s back end, steps on %s, and the norm is %s"
        norm = "fused" if fuses_norm else "vLLM's"
        _log.info_once(message, self.stock.__name__, backend("prefill"), backend("decode"), norm)
