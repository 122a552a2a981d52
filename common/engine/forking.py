"""Forking loader workers from a process that has other threads."""

from __future__ import annotations

import logging
import multiprocessing
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext, ForkContext, ForkProcess
from typing import Any

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 10.0  # a new worker answers within milliseconds, or never
_ATTEMPTS = 5


def worker_context() -> BaseContext | None:
    """Return a `DataLoader`'s `multiprocessing_context`: ours for forking, else the platform's."""
    return _Context() if multiprocessing.get_start_method() == "fork" else None


class _Worker(ForkProcess):
    """A process that is forked again if it does not come up.

    One of gloo's threads takes a lock of the interpreter just after a collective. Under Python
    3.11 a child that is forked at that moment waits for the lock for ever, before any code of
    ours runs, and the whole run waits with it.
    """

    parent_end: Connection
    child_end: Connection

    @staticmethod
    def _Popen(worker: Any) -> Any:
        for _ in range(_ATTEMPTS):
            worker.parent_end, worker.child_end = multiprocessing.Pipe()
            with worker.parent_end, worker.child_end:
                child = ForkProcess._Popen(worker)
                if worker.parent_end.poll(_PATIENCE_SECONDS):
                    worker.parent_end.send_bytes(worker.parent_end.recv_bytes())
                    return child
                child.kill()
                child.wait()
            log.warning("a loader worker did not start, and is replaced")
        raise RuntimeError(
            f"a loader worker failed to start {_ATTEMPTS} times; --num_workers 0 needs none"
        )

    def run(self) -> None:
        self.parent_end.close()
        with self.child_end:
            self.child_end.send_bytes(b"up")
            # A worker that may still be killed must not hold the lock of a queue.
            self.child_end.recv_bytes()
        super().run()


class _Context(ForkContext):
    Process = _Worker
