"""Finding, reading and loading weights: strictly, and without unpickling arbitrary objects."""

from __future__ import annotations

import argparse
import hashlib
import pickle
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch
import yaml
from safetensors.torch import load_file
from torch import Tensor, nn

from . import files
from .errors import UserError, first_line

# As their publishers state them.
_LICENCES = {
    "(?i)swav": "CC BY-NC 4.0: no commercial use",
    r"^timm/resnet\d+\.a1_in1k$|^facebook/detr-resnet-\d+$|^google(-bert)?/bert[-_]": "Apache-2.0",
    r"^google/(siglip2?|owlvit)-|^Intel/dpt-large$": "Apache-2.0",
    r"^timm/\w+\.tv_in1k$": "BSD-3-Clause",
}


def looks_like_hub_id(name: str) -> bool:
    """Return whether `name` can be `owner/repository`, rather than a mistyped local path."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or Path(name).parent.is_dir():
        return False
    return Path(name).suffix not in (
        ".pt",
        ".pth",
        ".tar",
        ".safetensors",
        ".csv",
        ".tsv",
        ".json",
        ".jsonl",
        ".parquet",
    )


def describe_source(source: str | Path) -> str:
    """Return the name and licence of pretrained weights, without any path or password."""
    address = urlparse(str(source))
    path = Path(source).expanduser()
    name = Path(address.path).name
    is_on_hub = not path.exists() and looks_like_hub_id(str(source))
    if address.scheme in ("http", "https"):
        name = f"{name} from {address.hostname}"
    elif is_on_hub:
        name = str(source)

    for pattern, licence in _LICENCES.items():
        if re.search(pattern, name):
            return f"{name} ({licence})"
    with suppress(UserError):  # many have no model card
        card = download(name, "README.md") if is_on_hub else path / "README.md"
        if card.is_file() and (stated := _licence_in(files.read_text(card))):
            return f"{name} ({stated})"
    return f"{name} (see its own licence)"


def _licence_in(card: str) -> str | None:
    """Return the licence that a model card's header states."""
    from huggingface_hub.repocard import REGEX_YAML_BLOCK

    header = REGEX_YAML_BLOCK.search(card)
    try:
        entries = yaml.safe_load(header[2]) if header else None
    except (yaml.YAMLError, ValueError, RecursionError):  # as for a date that does not exist
        return None
    if not isinstance(entries, dict):
        return None

    stated = entries.get("license_name") or entries.get("license")
    names = stated if isinstance(stated, list) else [stated]
    known = [name for name in names if isinstance(name, str) and name not in ("other", "unknown")]
    return ", ".join(known) or None


def is_foreign_file(path: Path) -> bool:
    """Return whether `path` is a checkpoint on its own, such as a paper's, and not an export's."""
    return path.is_file() and not (
        path.name == "model.safetensors" and path.with_name("config.json").is_file()
    )


def fetch_folder(source: str, *more_files: str) -> Path:
    """Return a folder with `config.json`, `model.safetensors` and `more_files`; download if due."""
    path = Path(source).expanduser()
    if path.is_file() and not is_foreign_file(path):
        return path.parent
    if path.is_dir():
        if not (path / "config.json").exists() and (path / "best").is_dir():
            raise UserError(
                f"{source} is a run's folder; "
                f"the models are in {path / 'best'} and {path / 'final'}"
            )
        return path
    if not looks_like_hub_id(source):
        raise UserError(f"{source}: no such {'folder' if path.exists() else 'file or folder'}")
    for name in ("config.json", *more_files):
        download(source, name)
    return download(source, "model.safetensors").parent


def fetch_file(source: str) -> Path:
    """Return the weights file that a path, an address or a Hub id names. Downloads are cached."""
    if urlparse(source).scheme not in ("http", "https"):
        path = Path(source).expanduser()
        return path if path.is_file() else fetch_folder(source) / "model.safetensors"
    digest = hashlib.sha256(source.encode()).hexdigest()[:8]
    path = Path(torch.hub.get_dir(), "checkpoints", f"{digest}-{Path(urlparse(source).path).name}")
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(source, str(path))
        except OSError as error:
            raise UserError(f"{source}: could not be downloaded ({first_line(error)})") from None
    return path


def read_tensors(path: Path, *keys: str) -> dict[str, Tensor]:
    """Return a safetensors or PyTorch file's tensors: those under the first of `keys` it has."""
    return _named(read_checkpoint(path), path, keys)


def read_tensor(path: Path, name: str, *keys: str) -> Tensor:
    """Return the one tensor that a file holds, or the one called `name` among its tensors."""
    content = read_checkpoint(path)
    tensor = content if isinstance(content, Tensor) else _named(content, path, keys).get(name)
    if tensor is None or not tensor.ndim:
        raise UserError(f"{path}: expected one bare tensor, or one named {name}")
    return tensor


def read_checkpoint(path: Path) -> Any:
    """Return all that a file holds, which may be only tensors and plain values."""
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            safe = path.suffix == ".safetensors"
            return (
                load_file(path) if safe else torch.load(path, map_location="cpu", weights_only=True)
            )
    except pickle.UnpicklingError:
        raise UserError(
            f"{path}: not a checkpoint, or it holds pickled objects, which are never loaded"
        ) from None
    except Exception as error:  # a file cut short fails in many ways
        raise UserError(f"{path}: not a readable checkpoint ({first_line(error)})") from None


def _named(content: Any, path: Path, keys: tuple[str, ...]) -> dict[str, Tensor]:
    if isinstance(content, Mapping):
        content = next((content[key] for key in keys if key in content), content)
    if (
        not isinstance(content, Mapping)
        or not content
        or not all(isinstance(v, Tensor) for v in content.values())
    ):
        raise UserError(
            f"{path}: expected named tensors" + (f", bare or under `{keys[0]}`" if keys else "")
        )
    return {str(name).removeprefix("module."): tensor for name, tensor in content.items()}


def load_strictly(model: nn.Module, tensors: Mapping[str, Tensor], source: str | Path) -> None:
    wanted = model.state_dict()
    problems = {
        "missing": [name for name in wanted if name not in tensors],
        "unexpected": [name for name in tensors if name not in wanted],
        "of another shape": [
            f"{name} is {list(tensors[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in tensors and tensors[name].shape != tensor.shape
        ],
    }
    found = [
        f"{len(names)} tensor(s) {kind} ({', '.join(names[:3])}{', ...' * (len(names) > 3)})"
        for kind, names in problems.items()
        if names
    ]
    if found:
        raise UserError(f"{source} does not fit the model: {'; '.join(found)}")
    model.load_state_dict(tensors)


def rename(tensors: Mapping[str, Tensor], rules: Mapping[str, str | None]) -> dict[str, Tensor]:
    """Apply each regular expression to every name, in order. A rule to None drops the tensor."""
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in rules.items():
            if replacement is None and re.search(pattern, name):
                break
            name = re.sub(pattern, replacement or "", name)
        else:
            renamed[name] = tensor
    return renamed


def download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # its HTTP client's errors have no common base
        raise UserError(
            f"{repository}: not a local path, and the Hub did not give {name} ({first_line(error)})"
        ) from None
