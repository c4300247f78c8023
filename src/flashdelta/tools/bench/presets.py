"""The named lists of cases."""

from dataclasses import replace

from .workloads import Kind, Workload

_MIXED = (1300, 547, 2048, 963, 271, 3063)

_PREFILL = [
    Workload("prefill", "gdn", (8192,), 16, 32),
    Workload("prefill", "gdn", _MIXED, 16, 32),
    Workload("prefill", "gdn", (1024,) * 8, 16, 32),
    Workload("prefill", "gdn", (128,) * 64, 16, 32),
    Workload("prefill", "gdn", (512,), 16, 32),
    Workload("prefill", "gdn", (8192,), 16, 48),
    Workload("prefill", "gdn", (4096,) * 8, 16, 64),
    Workload("prefill", "gdn", (8192,), 4, 16),
    Workload("prefill", "gdn", (32768,), 2, 8),
    Workload("prefill", "gdn", (8192,), 16, 32, dtype="float32"),
    Workload("prefill", "kda", (8192,), 96, 96, bounded=True),
    Workload("prefill", "kda", (8192,), 96, 96, bounded=True, flavour="strong"),
    Workload("prefill", "kda", _MIXED, 96, 96, bounded=True),
    Workload("prefill", "kda", (1024,) * 8, 96, 96, bounded=True),
    Workload("prefill", "kda", (8192,), 32, 32, bounded=True),
    Workload("prefill", "kda", (16384,), 12, 12, bounded=True),
    Workload("prefill", "kda", (16384,), 12, 12, bounded=True, flavour="strong"),
    Workload("prefill", "kda", (8192,), 32, 32),
    Workload("prefill", "kda", _MIXED, 32, 32),
    *(
        replace(workload, bounded=bounded, packed=False)
        for bounded in (True, False)
        for workload in (
            Workload("prefill", "gdn2", (8192,), 96, 96),
            Workload("prefill", "gdn2", (16384,) * 2, 16, 16),
            Workload("prefill", "gdn2", (2048,) * 4, 16, 16),
            Workload("prefill", "gdn2", (4096,) * 4, 64, 64),
            Workload("prefill", "gdn2", (1024,) * 8, 8, 8, key_dim=64, value_dim=64),
            Workload("prefill", "gdn2", (2048,) * 8, 32, 32, key_dim=256, value_dim=256),
        )
    ),
]

_GDN_DECODE = [
    Workload("decode", "gdn", (1,) * batch, 16, 32, state_dtype=dtype)
    for dtype in ("float32", "bfloat16")
    for batch in (1, 8, 32, 128, 256)
]
_SNAPSHOTS = [
    Workload("verify", "gdn", (width,) * batch, 16, 32, norm=True) for width in (2, 4, 9) for batch in (1, 8, 64)
]
_FUSED = [Workload("decode", "gdn", (1,) * batch, 16, 32, conv=True, norm=True) for batch in (1, 8, 128)]
_FUSED += [Workload("decode", "gdn", (1,) * batch, 16, 32, conv=True, norm=True, layout="kv") for batch in (1, 64)]
_FUSED += [
    Workload("verify", "gdn", (width,) * batch, 16, 32, conv=True, norm=True) for width in (2, 4) for batch in (8, 64)
]
_TREES = [
    Workload("verify", "gdn", (nodes,), 16, 32, conv=True, norm=True, tree=tree)
    for nodes in (16, 64)
    for tree in (False, True)
]


def _over_journal(kind: Kind, *sizes: tuple[int, int]) -> list[Workload]:
    """GDN at these batches and widths, bare and with convolution and norm."""
    bare = [Workload(kind, "gdn", (width,) * batch, 16, 32, journal=16) for batch, width in sizes]
    return [*bare, *(replace(workload, conv=True, norm=True) for workload in bare)]


_REPLAY = [
    *_over_journal("verify", (8, 4), (64, 4), (64, 8)),
    Workload("verify", "gdn", (4,) * 64, 16, 32, journal=16, staggered=True),
    Workload("verify", "kda", (4,) * 64, 32, 32, journal=16),
]
_DEFERRED = [
    *_over_journal("decode", (8, 1), (32, 1), (128, 1)),
    *(Workload("decode", "gdn", (1,) * batch, 16, 32, journal=8) for batch in (8, 32, 128)),
    *(Workload("decode", "gdn", (1,) * 128, 16, 32, state_dtype="float16", journal=size) for size in (8, 16)),
    Workload("decode", "gdn", (1,) * 128, 16, 32, journal=16, staggered=True),
    Workload("decode", "kda", (1,) * 128, 32, 32, journal=8),
]
_CHANNEL = [
    *(Workload("decode", "kda", (1,) * batch, 32, 32) for batch in (1, 32, 128)),
    *(Workload("decode", "gdn2", (1,) * batch, 32, 32) for batch in (1, 32, 128)),
]

_ACCURACY = [
    replace(workload, flavour=flavour)
    for workload in (
        Workload("accuracy", "gdn", (4096,), 16, 32),
        Workload("accuracy", "kda", (4096,), 32, 32, bounded=True),
        Workload("accuracy", "kda", (4096,), 32, 32),
        Workload("accuracy", "gdn2", (4096,), 16, 16, packed=False),
    )
    for flavour in ("normal", "repeated", "strong", "nodecay")
]

# One layer of each model, without tensor parallelism. Models that share a geometry appear once.
_MODEL_PROMPTS = [
    Workload("prefill", "gdn", (8192,), 16, 16, model="Qwen3.5-0.8B"),
    Workload("prefill", "gdn", (8192,), 16, 32, model="Qwen3-Next-80B+Qwen3.5-35B"),
    Workload("prefill", "gdn", (8192,), 16, 48, model="Qwen3.5-27B"),
    Workload("prefill", "gdn", (8192,), 16, 64, model="Qwen3.5-397B"),
    Workload("prefill", "gdn", (8192,), 16, 128, model="Qwen-128-heads"),
    Workload("prefill", "gdn", (8192,), 30, 30, key_dim=96, value_dim=192, neg_eigval=True, model="Olmo-Hybrid-7B"),
    Workload("prefill", "kda", (8192,), 32, 32, model="Kimi-Linear-48B"),
    Workload("prefill", "kda", (8192,), 96, 96, bounded=True, model="Kimi-K3"),
    Workload("prefill", "kda", (8192,), 64, 64, bounded=True, model="GLM-5.3-Flash"),
    Workload("prefill", "kda", (8192,), 32, 32, bounded=True, model="Ling-3.0-Flash"),
]
_MODELS = [*_MODEL_PROMPTS, *(replace(workload, kind="decode", lengths=(1,) * 32) for workload in _MODEL_PROMPTS)]

_QWEN_35B = Workload("prefill", "gdn", (8192,), 16, 32).as_layer()
_QWEN_27B = replace(_QWEN_35B, value_heads=48)
_KIMI_K3 = Workload("prefill", "kda", (8192,), 96, 96, bounded=True).as_layer()
_OLMO = Workload("prefill", "gdn", (8192,), 30, 30, 96, 192, neg_eigval=True, model="Olmo-Hybrid-7B").as_layer()
_CHAT = replace(_QWEN_35B, lengths=tuple(20 + (37 * row) % 181 for row in range(64)), batch="chat")


def _step(layer: Workload, batch: int) -> Workload:
    return replace(layer, kind="decode", lengths=(1,) * batch)


_LAYER = [
    *(replace(_QWEN_35B, lengths=(tokens,)) for tokens in (512, 1024, 2048, 8192)),
    *(replace(_QWEN_35B, flavour=flavour) for flavour in ("trained", "nodecay")),
    *(replace(_QWEN_35B, lengths=lengths) for lengths in (_MIXED, (1024,) * 8)),
    replace(_QWEN_35B, lengths=(1,) * 200 + (1500, 6492), batch="busy"),
    _CHAT,
    *(replace(_QWEN_35B, lengths=(1024,), spare_tokens=8192 - 1024, spare_rows=rows) for rows in (0, 255)),
    replace(_QWEN_35B, value_heads=16),
    _QWEN_27B,
    replace(_QWEN_35B, key_heads=4, value_heads=16),
    replace(_QWEN_35B, lengths=(32768,), key_heads=2, value_heads=8),
    _OLMO,
    replace(_KIMI_K3, key_heads=32, value_heads=32, bounded=False),
    _KIMI_K3,
    replace(_KIMI_K3, lengths=(16384,), key_heads=12, value_heads=12),
    *(_step(_QWEN_35B, batch) for batch in (1, 8, 32, 128)),
    *(_step(_OLMO, batch) for batch in (1, 32)),
    *(_step(replace(_KIMI_K3, key_heads=24, value_heads=24, bounded=False), batch) for batch in (1, 32)),
    _step(_KIMI_K3, 32),
]

# The rows of the chart.
HEADLINES = {
    "Qwen3.5-35B, one 8k prompt": _QWEN_35B,
    "Qwen3.5-35B, 64 short prompts": _CHAT,
    "Qwen3.5-27B, one 8k prompt": _QWEN_27B,
    "Kimi-K3, one 8k prompt": _KIMI_K3,
    "Qwen3.5-35B, decode at batch 1": _step(_QWEN_35B, 1),
    "Qwen3.5-35B, decode at batch 128": _step(_QWEN_35B, 128),
    "Kimi-K3, decode at batch 32": _step(_KIMI_K3, 32),
}

_CPU_PROMPTS = [
    Workload("prefill", "gdn", (2048,), 16, 16, packed=False, dtype="float32"),
    Workload("prefill", "kda", (512,), 16, 16, packed=False, dtype="float32"),
    Workload("prefill", "gdn2", (512,), 16, 16, packed=False, dtype="float32"),
]
_CPU = [*_CPU_PROMPTS, *(replace(workload, kind="decode", lengths=(1,) * 8) for workload in _CPU_PROMPTS)]

PRESETS = {
    "layer": _LAYER,
    "prefill": _PREFILL,
    "step": [*_GDN_DECODE, *_SNAPSHOTS],
    "fused": _FUSED,
    "replay": _REPLAY,
    "deferred": _DEFERRED,
    "channel": _CHANNEL,
    "trees": _TREES,
    "accuracy": _ACCURACY,
    "models": _MODELS,
    "cpu": _CPU,
}
DEFAULT_PRESETS = {
    "cuda": ["layer", "prefill", "step", "fused", "replay", "deferred", "channel", "trees"],
    "cpu": ["cpu"],
}
