"""A label file for each image, under the same name or nearly."""

from __future__ import annotations

import dataclasses
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from .. import files
from ..errors import UserError
from ..images import images_among, is_image
from ..inspecting import inspect_all
from ..split_names import split_named
from .formats import LABEL_SUFFIXES, read_file
from .record import Annotated, BoxFormat, Mark
from .yolo import NAME_FILES, class_names

log = logging.getLogger(__name__)

# What tools and people add to an image's name
_ADDED = re.compile(
    r"(?:^|(?<=/))(?:cellcounter|results|dots|masks?|labels?|gt)[-_ ]"
    r"|[-_. ]?(?:cp_)?(?:dots?|masks?|label(?:s|ed|led)?|points|shapes|seg|gt|ann(?:otations?)?)$",
    re.IGNORECASE,
)
_IMAGE_WORD = re.compile(r"(?i)(?:^|(?<=/))(?:image|img)[-_ ]|[-_ ]?(?:cells?|image|img|raw)$")


def key_of(path: Path, folder: Path) -> str:
    return files.composed(files.name_in(folder, path).rpartition(".")[0])


class Pairing:
    """The images and label files of two folders, or of one, by the images' names."""

    def __init__(self, images: Path, labels: Path, found: Collection[Path]) -> None:
        """`found` has the files of both folders."""
        self.image_folder, self.label_folder = images, labels
        pictures = [path for path in found if is_image(path)]
        if labels.parent == images:
            pictures = sorted(set(pictures) - set(_below(labels, pictures)))
        self.images = {key_of(path, images): path for path in _below(images, pictures)}
        self._loosely = {_IMAGE_WORD.sub("", key).lower(): key for key in self.images}
        self._loosely |= {key.lower(): key for key in self.images}

        candidates = [path for path in _below(labels, found) if _may_be_label(path)]
        self.choices: dict[str, list[Path]] = defaultdict(list)
        self.strays: list[Path] = []
        for path in sorted(candidates, key=_rank):
            key = self._image_of(path)
            if key is not None:
                self.choices[key].append(path)
            elif not _is_note(path) and not (is_image(path) and labels == images):
                self.strays.append(path)

        others = (path for path in _below(labels, found) if not _may_be_label(path))
        self.unread = {_ADDED.sub("", key_of(path, labels)): path for path in others}
        masks = {path for paths in self.choices.values() for path in paths}
        self.images = {key: path for key, path in self.images.items() if path not in masks}
        self.namesakes = set(_below(images, pictures)) - masks - set(self.images.values())

    def _image_of(self, label: Path) -> str | None:
        own = key_of(label, self.label_folder)
        bare = _ADDED.sub("", own)
        is_among_images = is_image(label) and self.label_folder == self.image_folder
        if is_among_images and (bare == own or own in self.choices):  # it has labels itself
            return None

        for name in [bare] if is_among_images else [own, bare]:
            stem = name.rpartition(".")[0] if is_image(Path(name)) else name  # a.png.json
            key = name if name in self.images else self._loosely.get(stem.lower())
            if key is not None:
                return key
        return None


def pair_up(images: Path, labels: Path) -> Pairing:
    found = [path for folder in dict.fromkeys([images, labels]) for path in files.walk(folder)]
    images_among(found)
    return Pairing(images, labels, found)


def read_paired(pairing: Pairing, root: Path, box_format: BoxFormat | None) -> dict[str, Annotated]:
    """Return a record for each image, and for each label file without one, by name."""
    # Tools leave notes among the labels, which name no image.
    orphans = [path for path in pairing.strays if path.suffix.lower() == ".xml" or is_image(path)]
    chosen = [paths[0] for paths in pairing.choices.values()]
    contents = _read_all([*chosen, *pairing.strays], box_format)
    by_key = {key: paths[0] for key, paths in pairing.choices.items()}
    unused = [path for paths in pairing.choices.values() for path in paths[1:]]

    records = {}
    by_file_name = {key.rpartition("/")[2]: key for key in pairing.images}
    for path in pairing.strays:
        stated = re.split(r"[/\\]", contents[path].name)[-1].rpartition(".")[0]
        key = by_file_name.get(files.composed(stated))
        if key is not None and key not in by_key:
            by_key[key] = path
        elif key is None and (path in orphans or stated):
            key = key_of(path, pairing.label_folder)
            records[key] = without_image(key, str(path), pairing)
        else:
            unused.append(path)

    # By YOLO's rule, an image without objects needs no file.
    in_yolo = [path for path in chosen if path.suffix == ".txt" and contents[path].in_fractions]
    for key, image in pairing.images.items():
        record = contents[by_key[key]] if key in by_key else Annotated("", str(image))
        if key not in by_key and not in_yolo:
            record.problem = _missing_label(key, image, pairing)
        record.name, record.image = files.name_in(pairing.image_folder, image), image
        records[key] = record

    if in_yolo:
        above = dict.fromkeys(
            [pairing.label_folder, in_yolo[0].parent, root, root.absolute().parent]
        )
        names = class_names(list(above))
        for record in (contents[path] for path in in_yolo):
            marks = record.marks
            record.marks = [
                mark._replace(label=names.get(mark.label, mark.label)) for mark in marks
            ]
        bare = [image for key, image in pairing.images.items() if key not in by_key]
        warn_of(bare, "image(s) have no label file, which in YOLO's layout means no objects")
    warn_of(unused, "label file(s) are not used, as their image has another or is not there")
    warn_of(sorted(pairing.namesakes), "image(s) are not used, as another has the same name")
    return dict(sorted(records.items()))


def without_image(key: str, where: str, pairing: Pairing) -> Annotated:
    problem = f"{where}: its image is missing: there is no {key}.* in {pairing.image_folder}"
    return Annotated(key, where, problem=problem, image=pairing.image_folder / key)


def warn_of(paths: list[Path], what: str) -> None:
    if paths:
        log.warning(f"{len(paths)} {what}, such as {paths[0]}")


def _missing_label(key: str, image: Path, pairing: Pairing) -> str:
    if key in pairing.unread:
        found = pairing.unread[key]
        return f"{image}: its annotation {found} is of a kind that is not read; see docs/data.md"
    return f"{image}: its annotation is missing: there is no {key}.* in {pairing.label_folder}"


def _read_all(paths: list[Path], box_format: BoxFormat | None) -> dict[Path, Annotated]:
    def read(path: Path) -> dict[str, Any]:
        records = read_file(path, box_format)
        if len(records) != 1:
            raise UserError(f"{path}: it describes {len(records)} images; give it as --data")
        return vars(records[0])

    contents = {}
    results = inspect_all(paths, read, f"labels 2 {box_format}", lambda path: [path])
    for path, found in zip(paths, results, strict=True):
        if isinstance(found, UserError):
            contents[path] = Annotated("", str(path), problem=str(found))
        else:
            contents[path] = dataclasses.replace(
                Annotated(**found),
                marks=_from_json(found["marks"]),
                examples=_from_json(found["examples"]),
                size=found["size"] and tuple(found["size"]),
            )
    return contents


def _from_json(marks: list[Any]) -> list[Mark]:
    return [Mark(label, tuple(point), box and tuple(box)) for label, point, box in marks]


def _below(folder: Path, paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if path.parts[: len(folder.parts)] == folder.parts]


def _may_be_label(path: Path) -> bool:
    return path.suffix.lower() in LABEL_SUFFIXES or is_image(path)


def _is_note(path: Path) -> bool:
    is_list = path.suffix == ".txt" and split_named(path.stem) is not None
    return is_list or path.name in NAME_FILES or path.name.lower().startswith("readme")


def _rank(path: Path) -> int:
    return len(LABEL_SUFFIXES) if is_image(path) else LABEL_SUFFIXES.index(path.suffix.lower())
