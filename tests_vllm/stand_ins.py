"""What these tests stand in for: a platform with a card, and the tensor-parallel group."""

import importlib
import types
from unittest import mock

import torch
import triton.language as tl
import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum


class CardlessPlatform(Platform):
    """On an unnamed platform vLLM's layers take their CUDA paths, and ask nothing of its compiled extensions."""

    _enum = PlatformEnum.UNSPECIFIED
    device_name = device_type = "cpu"
    dispatch_key = "CPU"

    @classmethod
    def current_device(cls):
        return torch.device("cpu")

    @classmethod
    def is_pin_memory_available(cls):
        return False


def install_platform():
    """Call this before importing anything else from vLLM."""
    vllm.platforms.current_platform = CardlessPlatform()


def named_cuda():
    return mock.patch.object(CardlessPlatform, "_enum", PlatformEnum.CUDA)


def interpret_vllms_steps(monkeypatch):
    """Their modules bind `exp` and `log` on import, before Triton's interpreter can swap in its own."""
    fla, kda = "vllm.third_party.flash_linear_attention.ops", "vllm.models.kimi_k3.nvidia.ops.third_party.kda"
    for module in map(importlib.import_module, (f"{fla}.fused_recurrent", f"{kda}.fused_recurrent")):
        monkeypatch.setattr(module, "exp", lambda x: tl.exp(x))
        monkeypatch.setattr(module, "log", lambda x: tl.log(x), raising=False)


def interpret_kimi_k3s_staging(monkeypatch):
    """The kernel that pads its metadata for a graph insists on a card, but runs in the interpreter."""
    module = importlib.import_module("vllm.models.kimi_k3.nvidia.kda_metadata")
    as_if_on_a_card = mock.patch.object(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(module, "stage_spec_decode_metadata", as_if_on_a_card(module.stage_spec_decode_metadata))


def tensor_parallel_group(size):
    """The last of `size` ranks, whose peers add nothing to a sum."""
    group = types.SimpleNamespace(world_size=size, rank_in_group=size - 1, all_reduce=lambda tensor: tensor)
    return mock.patch("vllm.distributed.parallel_state._TP", group)
