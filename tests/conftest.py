import os

# Before torch is imported. One thread keeps two test workers, and the processes they launch, out of each other's way.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
if os.uname().sysname == "Linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
