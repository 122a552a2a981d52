"""The output folder: one launch at a time, one run for good, and no result lost to a later one."""

from __future__ import annotations

import errno
import logging
import os
import secrets
import time
from pathlib import Path
from typing import Any

import filelock
import yaml
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object

from .. import files
from ..errors import UserError
from ..options import RunOptions
from ..samples import digest
from . import record
from .ledger import CHECK, LAUNCH, RESULT, RUN, SCORE, Ledger, matches
from .sources import describe_code, edited_files

log = logging.getLogger(__name__)

# Processes whose launcher was killed take a moment to save and leave, so a busy folder is given
# this long.
LOCK_PATIENCE_SECONDS = 10
TRAINING = "training"  # what the result at the documented paths is of, while it is a run's own
_WRITES = {
    "train": (*RUN, *SCORE, *LAUNCH),
    "check": (*CHECK, "report.html", "log.txt", "environment.jsonl"),
    "export": ("onnx", *LAUNCH),
}
_OTHERWISE = ("predictions.jsonl", "predictions.csv", "unfinished", *SCORE, *LAUNCH)


class OutputFolder:
    def __init__(self, options: RunOptions, accelerator: Accelerator) -> None:
        self.options, self.accelerator = options, accelerator
        self.path = Path(options.output_dir or ".").expanduser()
        self.ledger = Ledger(self.path)
        self._absolute = self.path.absolute()
        self._identity: dict[str, Any] = {}
        # A lock that is only a file would outlive a killed launch.
        self._lock = filelock.FileLock(self.path / ".lock", fallback_to_soft=False)
        self._has_room = False
        if accelerator.is_main_process:
            self._take_lock()
            try:
                self._require_usable()
            except UserError:
                self.close()
                raise
        accelerator.wait_for_everyone()
        if int(os.environ.get("LOCAL_WORLD_SIZE", 0)) < accelerator.num_processes > 1:
            self._check_shared()

    def close(self) -> None:
        self._lock.release()

    # The run

    def holds_training(self) -> bool:
        return record.has_saved(self.path) and record.read_record(self.path) is not None

    def claim(self, samples: int, fingerprint: str | None) -> dict[str, Any] | None:
        """Refuse a folder that holds another run. Return how this run ended, if it has."""
        self._identity = record.identity(
            self.options, samples, fingerprint, describe_code(self.options)
        )
        found = None
        if self.accelerator.is_main_process and self.holds_training():
            found = record.read_record(self.path)
        stored = broadcast_object_list([found])[0]
        if stored is None:
            return None

        if changes := record.changes(stored, self._identity, self.options):
            raise UserError(
                f"{self.path} holds another run: {'; '.join(changes)}. "
                "Undo that, or use a new --output_dir"
            )
        if edited := ", ".join(edited_files(stored.get("code", {}), self._identity["code"])):
            if not self.options.allow_edits:
                raise UserError(
                    f"{self.path} holds a run from before an edit to {edited}. "
                    "Use a new --output_dir, or give --allow_edits to go on regardless"
                )
            log.warning(f"this run went on after an edit to {edited}")
        finished: dict[str, Any] | None = stored["finished"]
        return finished

    def record(self, finished: dict[str, Any] | None) -> None:
        if self.accelerator.is_main_process:
            files.write_json(self.path / "run.json", {**self._identity, "finished": finished})

    def write_config(self) -> None:
        path = self.path / "config.yaml"
        in_use = Path(self.options.config or "").expanduser().resolve() == path.resolve()
        if not self.accelerator.is_main_process or (in_use and path.exists()):
            return
        if path.is_file() and self.ledger.note(path.name) not in ("", digest([path.read_bytes()])):
            self._move_aside({path.name}, "edited")

        # The file must stand alone, so it does not point at the one that it was resolved from.
        values = {name: value for name, value in self.options.as_dict().items() if name != "config"}
        files.write_text(path, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))
        self.ledger.note(path.name, digest([path.read_bytes()]))

    def own_score(self) -> Path | None:
        """Return the folder with the run's own results, which an evaluation may have moved."""
        for folder in (self.path, *sorted(self.path.glob(f"earlier/*_{TRAINING}"), reverse=True)):
            results = folder / "results.json"
            if results.is_file() and "step" in files.read_json(results):
                return folder
        return None

    # Results

    def may_replace(self, path: Path, writing: bool) -> bool:
        """The guard of `files`: return whether `path` is ours, and claim it for writing."""
        if self._absolute not in path.absolute().parents:
            return True
        name = path.absolute().parts[len(self._absolute.parts)]
        if name.startswith("."):
            return True
        if not writing:
            return self.ledger.owns(name)
        if matches(name, RESULT):
            self.make_room(None)
        self.ledger.claim(name)
        return True

    def make_room(self, subject: str | None) -> None:
        """Move the present result to earlier/, unless it is of this `subject`. It acts once."""
        if self._has_room or not self.accelerator.is_main_process:
            return
        self._has_room = True
        training, note = self.holds_training(), self.path / ".result"
        # Format 1 left no note.
        present = "" if (self.path / "predictions.jsonl").exists() else TRAINING
        if note.is_file():
            present = note.read_text()
        if subject == present and (training or subject != TRAINING):
            return

        patterns = [*RESULT, *CHECK]
        if not training:
            # A launch that saved nothing may have left these.
            patterns += [*LAUNCH, "last_good", "metrics.jsonl", "tensorboard"]
        has_own_score = training and self.own_score() == self.path
        if not has_own_score:
            patterns += SCORE
        names = {name for name in self.ledger.names() if matches(name, patterns)}

        note.write_text("")  # a kill while moving leaves nothing that could pass for the old result
        self._move_aside(names, "result")
        if has_own_score and self.options.mode == "eval":
            self._move_aside(self.ledger.names() & set(SCORE), TRAINING)
        note.write_text(subject or "")

    def _move_aside(self, names: set[str], kind: str) -> None:
        # What a kill leaves here joins the rest next time.
        draft = self.path / "earlier" / f".{kind}"
        if not names and not draft.exists():
            return
        for flag in ("input", "data", "weights"):
            given = Path(getattr(self.options, flag) or "").expanduser().resolve()
            if used := [
                name for name in names if given.is_relative_to((self.path / name).resolve())
            ]:
                raise UserError(
                    f"--{flag} is in {self.path / used[0]}, an earlier result. "
                    "Use another --output_dir"
                )

        earlier = self.ledger.claim("earlier")
        draft.mkdir(parents=True, exist_ok=True)
        for name in sorted(names):
            (self.path / name).rename(draft / name)
            self.ledger.release(name)
        numbers = [int(path.name[:4]) for path in earlier.glob("[0-9][0-9][0-9][0-9]_*")]
        target = draft.rename(earlier / f"{max(numbers, default=0) + 1:04d}_{kind}")
        log.info(f"the earlier result is now in {target}")

    # Starting

    def _require_usable(self) -> None:
        self.ledger.adopt()
        self.ledger.require_free(_WRITES.get(self.options.mode, _OTHERWISE))
        if (
            self.options.mode == "train"
            and record.has_saved(self.path)
            and not self.holds_training()
        ):
            raise UserError(
                f"{self.path} holds models or checkpoints, but not their run.json, "
                "and training would overwrite them. "
                "Copy the run's whole folder, or use a new --output_dir"
            )

    def _take_lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=LOCK_PATIENCE_SECONDS)
        except filelock.Timeout:
            raise UserError(
                f"{self.path} is in use by another launch; wait, or use a new --output_dir"
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise UserError(f"--output_dir {self.path}: {error.strerror}") from None
            log.warning(f"{self.path} cannot be locked: start only one launch at a time there")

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
            raise UserError(
                f"--output_dir {self.path} must be on a file system that every machine shares"
            )
