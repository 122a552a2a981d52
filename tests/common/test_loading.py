import multiprocessing
import os
import random
import time

import numpy as np
import psutil
import pytest
import torch

from common.engine import forking
from common.engine.loading import Request, evaluation_requests, load, training_requests
from common.errors import UserError

CPU = torch.device("cpu")


def global_batches(steps, processes=1, accumulation=1, seed=0):
    shares = [
        list(training_requests(26, 12, seed, steps, rank, processes, accumulation))
        for rank in range(processes)
    ]
    return [
        [
            i
            for share in shares
            for request in share[n * accumulation : (n + 1) * accumulation]
            for i in request.indices
        ]
        for n in range(len(steps))
    ]


@pytest.mark.parametrize(("processes", "accumulation"), [(2, 1), (1, 3), (3, 2), (12, 1)])
def test_the_global_batch_ignores_the_hardware(processes, accumulation):
    assert global_batches(range(3, 7), processes, accumulation) == global_batches(range(7))[3:]


def test_each_epoch_and_seed_has_its_own_order():
    a, b, c, _ = global_batches(range(4))
    assert len({*a, *b}) == 24 and a != c and a != global_batches(range(1), seed=1)[0]


@pytest.mark.parametrize("size", [1, 3, 11])
@pytest.mark.parametrize("processes", [1, 2, 5])
def test_evaluation_sees_each_sample_once_and_in_order(size, processes):
    requests = [
        request
        for rank in range(processes)
        for request in evaluation_requests(range(size), 4, rank, processes)
    ]
    assert [index for request in requests for index in request.indices] == list(range(size))


class Draws:
    def __getitem__(self, index):
        if index == 9:
            raise UserError("nine is bad")
        return torch.tensor([random.random(), np.random.rand(), torch.rand(())])


def draws(requests, workers=0):
    with load(Draws(), requests, None, 0, workers, CPU) as batches:
        return torch.cat([batch for _, batch in batches])


def test_draws_follow_the_sample_and_epoch_and_leave_other_streams_alone():
    state = torch.get_rng_state()
    together = draws([Request(0, [0, 1]), Request(1, [0])])
    assert torch.equal(torch.get_rng_state(), state)
    assert len(together.unique()) == 9
    assert torch.equal(
        draws([Request(1, [0]), Request(0, [1]), Request(0, [0])], workers=2), together.flip(0)
    )


def test_an_error_in_a_worker_arrives_as_it_was_written():
    with pytest.raises(UserError, match=r"^nine is bad$"):
        draws([Request(0, [9])], workers=1)


@pytest.fixture
def jam_forks(monkeypatch):
    """Return a function that leaves the next children stuck inside `fork`, and lists them."""
    if multiprocessing.get_start_method() != "fork":
        pytest.skip("workers are not forked here")
    fork, jammed = os.fork, []

    def jam(count, seconds):
        def jamming():
            child = fork()
            if len(jammed) < count:
                if child == 0:
                    time.sleep(60)
                    os._exit(1)
                jammed.append(child)
            return child

        monkeypatch.setattr(os, "fork", jamming)
        monkeypatch.setattr(forking, "_PATIENCE_SECONDS", seconds)
        return jammed

    return jam


def test_a_worker_that_never_starts_is_replaced_and_no_batch_is_lost(jam_forks):
    requests = [Request(0, [index]) for index in range(8)]
    jammed = jam_forks(1, seconds=1)
    assert torch.equal(draws(iter(requests), workers=2), draws(requests))
    assert len(jammed) == 1 and not psutil.pid_exists(jammed[0])


def test_workers_that_keep_failing_to_start_end_the_run(jam_forks):
    jammed = jam_forks(99, seconds=0.01)
    with pytest.raises(RuntimeError, match="failed to start 5 times"):
        draws([Request(0, [0])], workers=1)
    assert len(jammed) == 5 and not any(map(psutil.pid_exists, jammed))
