"""Exported models: `model.safetensors`, `config.json` and a model card in one folder."""

from __future__ import annotations

import dataclasses
import functools
import html
import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, cast

from safetensors.torch import save_file
from torch import Tensor, nn

from . import files
from .errors import UserError, first_line, printable
from .provenance import SAMPLES_FILE, Provenance
from .weights import fetch_folder, is_foreign_file, load_strictly, read_tensors

FORMAT_VERSION = 1


class Pretrained(nn.Module):
    """A module that is built from one dataclass, `self.config`, and opens from a folder."""

    model_type: ClassVar[str]
    config_class: ClassVar[type[Any]]
    config: Any

    @functools.cached_property
    def provenance(self) -> Provenance:
        """What it was made from. `Run.prepare` takes over its `facts`."""
        return Provenance()

    def preprocessing(self) -> dict[str, Any]:
        """Describe what must be done to an input, for readers of config.json."""
        return {}

    def card(self) -> str:
        """Return the model card's own paragraphs, in Markdown."""
        return ""

    def save_config(self, folder: Path) -> None:
        content = {
            "format_version": FORMAT_VERSION,
            "model_type": self.model_type,
            "model": dataclasses.asdict(self.config),
            "preprocessing": self.preprocessing(),
        }
        (folder / "config.json").write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def save_pretrained(self, folder: str | Path) -> None:
        export(self, self.state_dict(), Path(folder), self.provenance)

    def push_to_hub(self, repository: str, private: bool = True) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            self.save_pretrained(Path(scratch, "model"))
            push_folder(Path(scratch, "model"), repository, private)

    @classmethod
    def from_pretrained(cls, source: str | Path, **changes: Any) -> Self:
        """Open an export or a Hub id, strictly and in eval mode. `changes` alter its config."""
        folder = fetch_folder(str(source))
        path = folder / "config.json"
        stored = files.read_json(path)
        if (
            not isinstance(stored, dict)
            or stored.get("model_type") != cls.model_type
            or "format_version" not in stored
        ):
            raise UserError(f"{path}: not the config of an exported {cls.model_type} model")
        try:
            if stored["format_version"] > FORMAT_VERSION:
                raise UserError(f"format {stored['format_version']} is from a newer release")
            model = cls(cls.config_class(**stored["model"] | changes))
        except (KeyError, TypeError, UserError) as error:
            raise UserError(f"{path}: {error}") from None
        load_strictly(
            model, read_tensors(folder / "model.safetensors"), folder / "model.safetensors"
        )
        model.provenance = Provenance.read(folder)
        return model.eval()


def open_export(source: str | Path, task: str, *kinds: type[Pretrained]) -> Any:
    """Open an export or a Hub id as whichever of a task's `kinds` of model it holds."""
    if is_foreign_file(Path(source).expanduser()):
        raise UserError(f"{source} is no export's folder; the script's --weights takes such files")
    path = fetch_folder(str(source)) / "config.json"
    stored = files.read_json(path)
    for kind in kinds:
        if isinstance(stored, dict) and stored.get("model_type") == kind.model_type:
            return kind.from_pretrained(source)
    raise UserError(f"{path}: not the config of an exported {task} model")


def export(
    model: nn.Module,
    weights: Mapping[str, Tensor],
    folder: Path,
    provenance: Provenance,
    facts: Mapping[str, Any] | None = None,
    beside: Sequence[Any] = (),
    records: Mapping[str, Any] | None = None,
) -> None:
    """Write `weights` with the model's config and card. The folder opens even after a kill.

    A transformers model is written in its own format. `beside` holds more things with a
    `save_pretrained`, and `records` the content of more JSON files by their names.
    """
    with files.atomic(folder) as draft:
        draft.mkdir()
        tensors = {
            name: tensor.detach().cpu().contiguous().clone() for name, tensor in weights.items()
        }
        if _is_native(model):
            cast(Any, model).save_pretrained(draft, state_dict=tensors)
        else:
            save_file(tensors, draft / "model.safetensors")
        describe_model(model, provenance, beside, draft)
        for name, content in (records or {}).items():
            (draft / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

        library = "transformers" if _is_native(model) else "accelerate-vision-recipes"
        card = f"---\nlibrary_name: {library}\n---\n\n"
        if isinstance(model, Pretrained):
            card += model.card() + "\n"
        listed = {"training data": provenance.data, **provenance.facts, **(facts or {})}
        card += "".join(
            f"- {name.capitalize()}: {as_text(value)}\n" for name, value in listed.items() if value
        )
        if not isinstance(model, Pretrained):
            card += "\nThe terms of the weights and data that it was trained from apply.\n"
        (draft / "README.md").write_text(card, encoding="utf-8")
    if provenance.samples is None:
        files.remove(folder / SAMPLES_FILE)  # of the model that was here before


def describe_model(
    model: nn.Module, provenance: Provenance, beside: Sequence[Any], folder: Path
) -> None:
    """Write all of an export but the weights and the card."""
    for companion in beside:
        companion.save_pretrained(folder)
    if isinstance(model, Pretrained):
        model.save_config(folder)
    elif _is_native(model) and not (folder / "config.json").exists():
        cast(Any, model).config.save_pretrained(folder)
    provenance.write(folder)


def _is_native(model: nn.Module) -> bool:
    return not isinstance(model, Pretrained) and hasattr(model, "save_pretrained")


def as_text(value: object) -> str:
    """Return a user's text so that Markdown shows it as it is, as no tag, link or image."""
    text = html.escape(printable(str(value)), quote=False)
    return re.sub(r"[\\`*\[\]|~$]|\b_|_\b|:(?=//)", lambda mark: f"\\{mark[0]}", text)


def push_folder(folder: Path | None, repository: str, private: bool = True) -> None:
    """Create a repository on the Hub unless it exists, and upload any given export to it."""
    from huggingface_hub import HfApi

    try:
        name = HfApi().create_repo(repository, private=private, exist_ok=True).repo_id
        exposed = private and not HfApi().repo_info(name).private
        if folder is not None and not exposed:
            HfApi().upload_folder(repo_id=name, folder_path=folder, ignore_patterns=[SAMPLES_FILE])
    except Exception as error:  # its HTTP client's errors have no common base
        raise UserError(
            f"{repository}: the Hub refused it ({first_line(error)}). `hf auth login` signs in"
        ) from None
    if exposed:
        raise UserError(
            f"{name} is a public repository, so nothing was uploaded. "
            "Name another, or ask for it with --push_public (in Python, private=False)"
        )
