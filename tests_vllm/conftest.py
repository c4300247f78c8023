"""The plugin in vLLM's own layers, on the CPU: `pip install -e . vllm==0.33.0 pytest && pytest tests_vllm`."""

import os
import sys
from pathlib import Path
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # otherwise vLLM, finding no driver, stubs out its own Triton kernels
os.environ["HF_HUB_OFFLINE"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))  # for its tolerances and comparisons

import pytest
import stand_ins
import torch

torch.set_num_threads(1)
torch.use_deterministic_algorithms(True)  # fills `torch.empty` with NaN
stand_ins.install_platform()


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning")  # vLLM's dependencies give dozens


@pytest.fixture(scope="session", autouse=True)
def plugin():
    """Loaded as vLLM loads it, through the installed entry point."""
    from vllm.plugins import load_general_plugins

    with stand_ins.named_cuda(), mock.patch.dict(os.environ, FLASHDELTA_VLLM="1", VLLM_PLUGINS="flashdelta"):
        load_general_plugins()


@pytest.fixture(autouse=True)
def checked_inference(monkeypatch):
    """Check mode raises on any index of the plugin's that would null a live row, skip a checkpoint or race."""
    monkeypatch.setenv("FLASHDELTA_CHECK", "1")
    with torch.inference_mode():
        yield
