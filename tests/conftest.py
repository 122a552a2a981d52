import os

# Before torch is imported. One thread each keeps test workers and their launches apart.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
if os.uname().sysname == "Linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import pytest
import torch


@pytest.fixture
def cpu_routes(monkeypatch):
    """Take the convolution routes of an AVX2 processor, whichever this is."""
    monkeypatch.setattr("common.nn.cpu.convolution.WINS_HERE", True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
