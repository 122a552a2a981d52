"""Which code, command and hardware gave a result."""

from __future__ import annotations

import functools
import json
import platform
import sys
from contextlib import suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import urlparse

import torch

from ..weights import looks_like_hub_id
from .backends import Backend
from .launch import launcher_arguments
from .sources import checkout_commit

_PACKAGE = "accelerate-vision-recipes"
_LIBRARIES = "torch torchvision accelerate transformers timm deepspeed datasets av numpy pillow"


def describe_launch(backend: Backend) -> dict[str, Any]:
    device, launcher = backend.accelerator.device, launcher_arguments()
    return {
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        **(_software() if backend.accelerator.is_main_process else {}),
        "command": list(sys.argv),
        "seed": backend.options.seed,
        "hardware": {
            "config_file": launcher.config_file if launcher else None,
            "backend": backend.name,
            "processes": backend.accelerator.num_processes,
            "accumulation": backend.accumulation,
            "precision": backend.precision,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "system": f"{platform.system()} {platform.machine()}",
        },
    }


def without_paths(value: Any) -> Any:
    """Return plain values with each path or address cut to its last name. Hub ids stay."""
    if isinstance(value, dict):
        return {name: without_paths(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    if not isinstance(value, str):
        return value

    if value.startswith("--") and "=" in value:
        flag, _, rest = value.partition("=")
        return f"{flag}={without_paths(rest)}"
    if "://" in value:
        return Path(urlparse(value).path).name
    return value if looks_like_hub_id(value) else PureWindowsPath(value).name


@functools.cache
def _software() -> dict[str, Any]:
    libraries = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for name in (_PACKAGE, *_LIBRARIES.split()):
        with suppress(metadata.PackageNotFoundError):
            libraries[name] = metadata.version(name)

    version, commit = libraries.pop(_PACKAGE, None), checkout_commit()
    if version and commit is None:  # pip notes the commit of a git address
        origin = json.loads(metadata.distribution(_PACKAGE).read_text("direct_url.json") or "{}")
        commit = origin.get("vcs_info", {}).get("commit_id")
    return {"version": version, "commit": commit, "libraries": libraries}
