"""What an export remembers of its training, so that a later score means what it says."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from . import files
from .engine.record import read_record
from .errors import UserError, first_line
from .weights import describe_source, download, is_foreign_file, looks_like_hub_id

# Never uploaded: it would tell whether a given file was trained on.
SAMPLES_FILE = "training_samples.npy"


@dataclass
class Provenance:
    # For the card and the report: class, protocol, licence.
    facts: dict[str, str] = field(default_factory=dict)
    baseline: Any = None  # the trivial predictor as fitted on the training data, in plain values
    data: str | None = None  # the last name of --data
    val_size: float | None = None
    # The training files' digests, also those of the weights that it started from.
    samples: set[int] | None = None

    @property
    def channels(self) -> list[int]:
        """The `--channels` that the model was trained on, if any."""
        return [int(word) for word in self.facts.get("channels", "").split()]

    def has_seen(self, contents: Iterable[str]) -> bool:
        return self.samples is not None and any(
            int(content, 16) in self.samples for content in contents
        )

    def add_samples(self, contents: Iterable[str]) -> None:
        self.samples = (self.samples or set()) | {int(content, 16) for content in contents}

    def inherit(self, source: str | Path) -> None:
        """Count as trained on what another export was, whose weights this model takes in part."""
        if (samples := Provenance.read(source).samples) is not None:
            self.samples = (self.samples or set()) | samples

    def note_terms(self, source: str) -> None:
        """Add the terms of the folder or Hub id that this was read from, and training begins with.

        Whoever converts a bare file states its terms, and one's own export has none of its own.
        """
        path = Path(source).expanduser()
        if is_foreign_file(path) or (path.exists() and self.data):
            return
        terms = describe_source(path.parent if path.is_file() else source)
        earlier = self.facts.get("weights")
        self.facts["weights"] = f"{terms}, which started from {earlier}" if earlier else terms

    def write(self, folder: Path) -> None:
        """Add this to the config.json in `folder`, if there is one, and write the samples."""
        if (path := folder / "config.json").is_file():
            entry = {
                "facts": self.facts,
                "baseline": self.baseline,
                "data": self.data,
                "val_size": self.val_size,
            }
            path.write_text(
                json.dumps(files.read_json(path) | {"provenance": entry}, indent=2) + "\n"
            )
        if self.samples is not None:
            np.save(folder / SAMPLES_FILE, np.sort(np.fromiter(self.samples, np.uint64)))

    @classmethod
    def read(cls, source: str | Path) -> Provenance:
        """Return that of an export, a checkpoint or a Hub id. Any other source has an empty one."""
        path = Path(source).expanduser()
        if not path.exists() and looks_like_hub_id(str(source)):
            with suppress(UserError):  # whoever opens the model says what is wrong
                path = download(str(source), "config.json").parent
        folder = path.parent if path.is_file() else path
        if is_foreign_file(path) or not folder.is_dir():
            return cls()

        path = folder / "config.json"
        config = files.read_json(path) if path.is_file() else None
        entry = config.get("provenance") if isinstance(config, dict) else None
        try:
            found = cls._from_format_1(folder) if entry is None else cls(**entry)
            if (folder / SAMPLES_FILE).is_file():
                found.samples = set(np.load(folder / SAMPLES_FILE, allow_pickle=False).tolist())
        except (TypeError, ValueError, EOFError) as error:
            raise UserError(
                f"{folder}: its provenance or {SAMPLES_FILE} is damaged ({first_line(error)})"
            ) from None
        return found

    @classmethod
    def _from_format_1(cls, folder: Path) -> Provenance:
        """Such an export stored none. Its run's options tell most, and its card the rest."""
        home = folder.resolve().parent
        record = read_record(home.parent if home.name == "checkpoints" else home)
        if record is not None:
            options = record["options"]
            facts = {name: options[name] for name in ("category", "protocol") if options.get(name)}
            return cls(facts, data=data_name(options.get("data")), val_size=options.get("val_size"))
        card = files.read_text(folder / "README.md") if (folder / "README.md").is_file() else ""
        named = re.search(r"^- Training data: (.+)$", card, re.MULTILINE)
        protocol = re.search(r"^- Score: .*; protocol: (.+)$", card, re.MULTILINE)
        return cls({"protocol": protocol[1]} if protocol else {}, data=named[1] if named else None)


def weights_name(source: str) -> str:
    """Return a Hub id, a file's name, or an export's name with its run's, such as `pets/best`."""
    path = Path(source).expanduser().resolve()
    if re.fullmatch(r"best.*|final|last_good|step_\d+", path.name) and len(path.parents) > 1:
        run = path.parents[1] if path.name.startswith("step_") else path.parent
        return f"{run.name}/{path.name}"
    return source if looks_like_hub_id(source) and not path.exists() else path.name


def data_name(source: str | None) -> str:
    """Return the last name of a path or Hub id, which is all that an export or report shows."""
    return Path(source or "").expanduser().resolve().name if source else ""
