"""Other libraries' kernels as contenders. Each is imported only when it is given a case.

Whatever a rival cannot do in its kernel (activating a gate, reordering a state) is done for it, outside the timing.
"""

import torch

from ..contenders import Contender
from . import cudnn, fla, flashinfer, flashkda, transformers, vllm, vllm_replay
from .common import is_installed

# By device type.
RIVALS = {
    "cuda": [
        Contender("fla", fla.prefill, fla.decode),
        Contender("flashinfer", flashinfer.prefill, flashinfer.decode, flashinfer.verify, omits_norm=True),
        Contender("cudnn", cudnn.prefill),
        Contender("flashkda", flashkda.prefill),
        Contender("vllm", decode=vllm.decode, verify=vllm.verify, layer_prefill=vllm.layer_prefill),
        Contender("vllm-mtp", decode=vllm.mtp, verify=vllm.mtp),
        Contender("vllm-replay", decode=vllm_replay.decode, verify=vllm_replay.verify, settle=vllm_replay.settle),
    ],
    "cpu": [Contender("transformers", transformers.prefill)],
}
# Any other rival is named after the package that holds it.
_PACKAGES = {"flashkda": "vllm", "vllm-mtp": "vllm", "vllm-replay": "vllm"}


def installed_rivals(device: torch.device) -> list[Contender]:
    return [rival for rival in RIVALS[device.type] if is_installed(_PACKAGES.get(rival.name, rival.name))]
