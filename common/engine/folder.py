"""The output folder: one launch at a time, and one run for good."""

from __future__ import annotations

import dataclasses
import fcntl
import logging
import os
import secrets
import time
from pathlib import Path
from typing import Any

import yaml
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object

from .. import files
from ..errors import UserError
from ..options import RunOptions
from .loading import Samples

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# Processes whose launcher was killed take a moment to save and leave, so a busy folder is given this long.
LOCK_PATIENCE_SECONDS = 10


class OutputFolder:
    def __init__(self, options: RunOptions, accelerator: Accelerator) -> None:
        self.options, self.accelerator = options, accelerator
        self.path = Path(options.output_dir or ".").expanduser()
        self._record = self.path / "run.json"
        self._identity: dict[str, Any] = {}
        self._lock: int | None = None
        if accelerator.is_main_process:
            self._take_lock()
        accelerator.wait_for_everyone()
        if options.mode == "train" and int(os.environ.get("LOCAL_WORLD_SIZE", 0)) < accelerator.num_processes > 1:
            self._check_shared()

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def holds_training(self) -> bool:
        """A launch that failed before it saved anything leaves the folder free for any other run."""
        saved = any(self.path.glob("checkpoints/step_*")) or any((self.path / n).is_dir() for n in ("best", "final"))
        return saved and self._record.is_file()

    def claim(self, train_set: Samples) -> dict[str, Any] | None:
        """Refuse a folder that holds another run. Return how this run ended, if it has."""
        options = {k: v for k, v in self.options.as_dict().items() if k not in self.options.FREE_ON_RESUME}
        content = getattr(train_set, "fingerprint", None)
        self._identity = {"options": options, "samples": len(train_set), "fingerprint": content}
        found = files.read_json(self._record) if self.accelerator.is_main_process and self.holds_training() else None
        record = broadcast_object_list([found])[0]
        if record is None:
            return None
        if record["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self._record} has format {record['format_version']}, from a newer release")
        # An option that is newer than the record had its default then.
        before = {field.name: _default(field) for field in dataclasses.fields(self.options)} | record["options"]
        same_data = (record["samples"], record["fingerprint"]) == (len(train_set), content)
        moved = {"data"} if same_data and content is not None else set()
        changes = [
            f"--{name} was {before[name]} and is now {value}"
            for name, value in options.items()
            if before[name] != value and name not in moved
        ]
        if not changes and not same_data:
            changes = [f"the content of --data {self.options.data} has changed"]
        if changes:
            raise UserError(
                f"{self.path} holds another run: {'; '.join(changes)}. Undo that, or use a new --output_dir"
            )
        finished: dict[str, Any] | None = record["finished"]
        return finished

    def record(self, finished: dict[str, Any] | None) -> None:
        if self.accelerator.is_main_process:
            files.write_json(self._record, {"format_version": FORMAT_VERSION, **self._identity, "finished": finished})

    def write_config(self) -> None:
        if self.accelerator.is_main_process:
            # The file must stand alone, so it does not point at the one that it was resolved from.
            values = {name: value for name, value in self.options.as_dict().items() if name != "config"}
            files.write_text(self.path / "config.yaml", yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    def _take_lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path / ".lock", os.O_CREAT | os.O_WRONLY, 0o666)
        except OSError as error:
            raise UserError(f"--output_dir {self.path}: {error.strerror}") from None
        deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
        while True:
            try:
                # A POSIX lock dies with its process, is not inherited by loader workers, and works over NFS.
                fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except (BlockingIOError, PermissionError):
                if time.monotonic() > deadline:
                    raise UserError(
                        f"{self.path} is in use by another launch; wait, or use a new --output_dir"
                    ) from None
                time.sleep(0.2)
            except OSError as error:
                log.warning(f"{self.path} cannot be locked ({error.strerror}): start only one launch at a time there")
                return

    def _check_shared(self) -> None:
        probe = self.path / broadcast_object_list([f".probe_{secrets.token_hex(8)}"])[0]
        if self.accelerator.is_main_process:
            probe.touch()
        self.accelerator.wait_for_everyone()
        deadline = time.monotonic() + 5  # network file systems show new files late
        while not probe.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        seen = gather_object([probe.exists()])
        if self.accelerator.is_main_process:
            probe.unlink()
        if not all(seen):
            raise UserError(f"--output_dir {self.path} must be on a file system that every machine shares")


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
