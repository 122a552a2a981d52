"""Loader workers: as macOS and Python 3.14 start them, and as many as the memory holds.

`jobs.run` also pickles every dataset that a recipe loads.
"""

import multiprocessing
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from common.engine import feeding, loading
from common.options import RunOptions
from tests.support import jobs
from tests.support.outputs import assert_identical


@pytest.mark.slow
def test_spawned_workers_change_no_bit(tmp_path, monkeypatch):
    flags = ("recipes.image_classification", "--config", "smoke", "--epochs", 1)
    jobs.run(*flags, output=tmp_path / "alone")
    monkeypatch.setattr(loading, "worker_context", lambda: multiprocessing.get_context("spawn"))
    jobs.run(*flags, "--num_workers", 1, output=tmp_path / "spawned")
    assert_identical(tmp_path / "spawned", tmp_path / "alone")


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("shared_mb", "asked", "expected"),
    [
        (1000, None, (8, 2)),
        (160, None, (8, 1)),
        (64, None, (4, 1)),
        (8, None, (0, 1)),
        (8, 3, (3, 2)),
    ],
)
def test_workers_follow_a_batchs_bytes(shared_mb, asked, expected, monkeypatch, tmp_path):
    gpu = SimpleNamespace(device=torch.device("cuda"), process_index=0, num_processes=1)
    backend = SimpleNamespace(
        options=RunOptions(num_workers=asked), accelerator=gpu, accumulation=1
    )
    monkeypatch.setattr(feeding, "cores_per_process", lambda: 32)
    monkeypatch.setattr(feeding, "_SHARED_MEMORY", tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=shared_mb * 10**6))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**11))

    megabytes = [{"pixels": torch.zeros(10**6, dtype=torch.uint8)}] * 8
    with mock.patch.object(feeding, "load", wraps=loading.load) as load:
        feeding.Feeder(backend).training(megabytes, None, range(2))
    _, requests, _, _, workers, _, prefetch = load.call_args.args
    assert (workers, prefetch) == expected and len(list(requests)) == 2
