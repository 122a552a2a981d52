"""How a script fails: one message for a user's mistake, a traceback for ours, and never a hang."""

from __future__ import annotations

import atexit
import functools
import inspect
import multiprocessing
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import psutil
import torch
from accelerate.state import AcceleratorState, GradientState

from .engine import handover

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe.*peer|remote process exited"
)
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(Exception):
    """Something the user can fix. The message names the file, the place in it and the cause."""


def first_line(error: BaseException) -> str:
    """Return a library's error as one line, fit to quote in a `UserError`."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def printable(message: str) -> str:
    """Return a message that may quote users' text, without control codes and not too long."""
    if len(message) > 2000:
        message = f"{message[:1200]} ... {message[-600:]}"
    return _CONTROL.sub(lambda code: ascii(code[0])[1:-1], message)


def script(main: Callable[[], None]) -> Callable[..., dict[str, Any]]:
    """Decorate `main`, so that it serves as a command and as a function.

    As a command, every failure ends the process at once, with a non-zero status. With several
    processes success ends it too, so put nothing after `main()`.

    With a list of arguments, or in a notebook, it returns the results and raises its errors.
    """

    @functools.wraps(main)
    def entry(arguments: Sequence[object] | None = None) -> dict[str, Any]:
        if isinstance(arguments, str):
            raise UserError('main takes a list of words, as in main(["--config", "smoke"])')
        if arguments is not None:
            return _launch(main, [inspect.getfile(main), *map(str, arguments)])
        if _is_guest():
            return _launch(main, sys.argv)
        return _as_command(main)

    return entry


def _is_guest() -> bool:
    """Return whether the interpreter is a notebook's, a prompt's or `notebook_launcher`'s."""
    in_ipython = "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None
    return in_ipython or hasattr(sys, "ps1") or multiprocessing.parent_process() is not None


def _launch(main: Callable[[], None], argv: list[str]) -> dict[str, Any]:
    """Run `main`, and again for each test split that its run wants scored."""
    before, sys.argv = sys.argv, argv
    try:
        handover.take()
        main()
    finally:
        sys.argv = before
        # The next run may ask for another precision, and `notebook_launcher` wants a clean slate.
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    left = handover.take()
    for split, arguments in left.tests.items():
        left.results.setdefault("tests", {})[split] = _launch(main, [argv[0], *arguments])
    return left.results


def _as_command(main: Callable[[], None]) -> dict[str, Any]:
    try:
        results = _launch(main, sys.argv)
    except KeyboardInterrupt:
        _leave(130)
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else 0
        if status > 128 and torch.distributed.is_initialized():  # stopped by a signal
            _leave_group(status)
        if {"-h", "--help"} & set(sys.argv):  # taking torch down again would add a fifth
            _leave(status)
        raise
    except UserError as error:
        _complain(str(error))
    except Exception as error:
        if isinstance(error, OSError) and error.errno and error.filename:
            _complain(f"{error.filename}: {error.strerror}")
        if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
            _complain("another process of this run has failed; its own message gives the cause")
        traceback.print_exc()
        _leave(1)

    if torch.distributed.is_initialized():
        _leave_group(0)
    return results


def _complain(message: str) -> NoReturn:
    if int(os.environ.get("LOCAL_RANK", 0)) > 0:
        # Usually the first process has met the same error: it speaks, and the launcher ends this
        # one mid-sleep.
        time.sleep(10)
    print(f"error: {printable(message)}", file=sys.stderr)
    _leave(1)


def _leave_group(status: int) -> NoReturn:
    # Gloo's threads can abort an interpreter that is shutting down, and fail a sound run.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    atexit._run_exitfuncs()
    _leave(status)


def _leave(status: int) -> NoReturn:
    # An orderly exit would wait for collectives that the other processes may never join.
    for worker in psutil.Process().children():
        worker.kill()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
