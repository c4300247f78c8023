"""Context-parallel prefill, on gloo ranks that torchrun starts. The checks are in `ranks.py`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
from cases import make_case

import flashdelta as fd
from flashdelta import distributed

pytestmark = pytest.mark.slow

TIME_LIMIT_S = 200


def torchrun(folder, count, device):
    """The ranks meet through files and talk over loopback, so nothing listens on another interface."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / 'rendezvous'}"]
    environment = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(Path(fd.__file__).parents[1]), *sys.path]),
    }
    with subprocess.Popen([*command, ranks.__file__, folder, device], env=os.environ | environment) as launcher:
        try:
            return launcher.wait(TIME_LIMIT_S)
        finally:
            launcher.terminate()  # torchrun passes this on to its ranks


@pytest.mark.parametrize(("count", "device"), [(2, "cpu"), (4, "cpu"), pytest.param(2, "cuda", marks=pytest.mark.gpu)])
def test_ranks_pass_every_check(tmp_path, count, device):
    assert torchrun(tmp_path, count, device) == 0
    expected = {f"{check.__name__}.{rank}" for check in ranks.CHECKS[device] for rank in range(count)}
    assert expected - {path.name for path in tmp_path.iterdir()} == {"a_dead_rank_raises_on_the_others.0"}


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        distributed.prefill(**make_case(lengths=[4]))
