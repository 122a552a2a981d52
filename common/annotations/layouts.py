"""From `--data` to annotated images by split. The layout is recognised from the files."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from .. import files
from ..errors import UserError
from ..images import is_image
from ..split_names import split_named, splits_of_paths, unclear_split
from ..tables import header_in, is_table, read_table
from .columns import IMAGE_COLUMNS
from .formats import is_collection, read_file
from .paired import Pairing, pair_up, read_paired, warn_of, without_image
from .placing import find_images, to_upright_pixels
from .record import Annotated, Hints, Splits
from .table import has_shapes, read_rows
from .yolo import listed_splits, read_settings

_IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img")
_LABEL_FOLDERS = ("annotations", "dots", "labels", "masks", "points", "annotation", "label", "mask")


def read_annotations(source: str, hints: Hints) -> Splits:
    """Return the images of each split that the data has. Data without splits is all "train".

    Every process must make the same call.
    """
    path = Path(source).expanduser()
    if is_collection(path):
        splits = _by_split(_read_collection(path, path.parent), path)
    elif is_table(source):
        splits = _by_split(read_annotated_table(source, hints), path, by_folders=False)
    elif path.is_dir():
        splits = _read_folder(path, hints)
    elif path.suffix.lower() in (".yaml", ".yml") and path.is_file() and read_settings(path.parent):
        splits = _read_folder(path.parent, hints)
    elif path.exists():
        raise UserError(f"{source}: not a table, nor a file that labels many images; give a folder")
    else:
        raise UserError(f"{source}: no such file or folder")

    to_upright_pixels([record for records in splits.values() for record in records], hints.frame)
    return {split: records for split, records in splits.items() if records}


def read_annotated_table(source: str, hints: Hints) -> list[Annotated]:
    records = read_rows(read_table(source, IMAGE_COLUMNS), hints.box_format, source)
    path = Path(source).expanduser()
    images = [record.image for record in records[:20]]
    if path.is_file() and all(
        isinstance(image, Path) and not files.is_file(image) for image in images
    ):
        find_images(records, path, path.parent)
    return records


def _read_collection(path: Path, root: Path) -> list[Annotated]:
    records = read_file(path)
    find_images(records, path, root)
    return records


def _by_split(records: Sequence[Annotated], source: Path, by_folders: bool = True) -> Splits:
    """Divide images as their file says, or else by the folders in their names: images/test/."""
    marked = [record.split for record in records]
    if by_folders and not any(marked):
        marked = splits_of_paths([record.name for record in records], source)
    elif "train" in marked and None in marked:
        raise unclear_split(source, records[marked.index(None)].name)

    splits: Splits = defaultdict(list)
    for record, split in zip(records, marked, strict=True):
        splits[split or "train"].append(record)
    return splits


def _read_folder(root: Path, hints: Hints) -> Splits:
    for inner in (root / "CARPK_devkit" / "data", root / "data"):
        if (inner / "ImageSets").is_dir():
            root = inner
    folders = {path.name.lower(): path for path in files.visible(root) if path.is_dir()}
    images = next((folders[name] for name in _IMAGE_FOLDERS if name in folders), None)
    label_folders = [folders[name] for name in _LABEL_FOLDERS if name in folders]
    splits, described = _read_own_labels(root, images, label_folders, folders, hints)
    if splits and not (described or images or label_folders):  # side by side, at any depth
        return splits

    # Split folders hold datasets of their own, unless a file out here describes them.
    marked = set()
    for name, folder in folders.items():
        split = split_named(name)
        if split is None or split in described:
            continue
        for records in _read_folder(folder, hints).values():
            splits[split] += records
            marked.add(split)

    if "train" in marked:
        for name, folder in folders.items():
            is_other = not split_named(name) and folder not in label_folders
            if is_other and any(map(is_image, files.walk(folder))):
                raise unclear_split(root, f"{folder.name}/")
    if images and not splits:
        raise UserError(
            f"{root}: there are images, but no labels beside them; docs/data.md lists the formats"
        )
    return splits or _read_slides(root, list(folders.values()), hints)


def _read_own_labels(
    root: Path,
    images: Path | None,
    label_folders: list[Path],
    folders: dict[str, Path],
    hints: Hints,
) -> tuple[Splits, set[str]]:
    """Return what a folder's own labels describe, and which splits have a file for all images."""
    entries = [path for folder in (root, *label_folders) for path in files.visible(folder)]
    pairing = _pairing(root, images, label_folders)
    taken = {path for paths in pairing.choices.values() for path in paths} if pairing else set()
    others = [path for path in entries if path not in taken]

    # COCO's own download keeps captions and key points beside the instances.
    instances = [path for path in others if path.name.startswith("instances")]
    shared = list(filter(is_collection, instances)) or list(filter(is_collection, others))
    tables = list(filter(_is_table_of_objects, others))
    if shared or (tables and not taken):
        unused = [*sorted(taken), *tables] if shared else []
        warn_of(unused, f"label file(s) are not used beside {(shared or tables)[0].name}")
        splits = _read_shared_files(shared or tables, root, hints)
        return splits, set(splits)
    if pairing is None:
        return defaultdict(list), set()

    spare = [folder for folder in label_folders if folder != pairing.label_folder]
    spare += [path for path in tables if path not in pairing.strays]
    warn_of(spare, f"source(s) of labels are not used beside {pairing.label_folder}")
    records = read_paired(pairing, root, hints.box_format)
    lists = _split_lists(folders["imagesets"]) if "imagesets" in folders else {}
    if lists:
        return _as_listed(records, lists, pairing), set()

    splits = _by_split(list(records.values()), pairing.image_folder)
    listed = listed_splits(root) if splits.keys() == {"train"} else {}
    if set(listed.values()) - {"train"}:
        for record in records.values():
            record.split = listed.get(files.composed(record.name.rpartition("/")[2]))
        splits = _by_split(list(records.values()), root)
    return splits, set()


def _pairing(root: Path, images: Path | None, label_folders: list[Path]) -> Pairing | None:
    """Return the images with a label file each: in a folder of labels, or else side by side."""
    if images and label_folders:
        pairings = [pair_up(images, folder) for folder in label_folders]
        return next((pairing for pairing in pairings if pairing.choices), pairings[0])

    entries = [path for path in files.visible(root) if not path.is_dir()]
    if label_folders and any(map(is_image, entries)):
        found = [*entries, *files.walk(label_folders[0])]
        return Pairing(root, label_folders[0], found)

    has_xml = not images and any(path.suffix.lower() == ".xml" for path in entries)
    if has_xml or Pairing(root, root, entries).choices:
        return pair_up(root, root)
    if images and (pairing := pair_up(images, images)).choices:
        return pairing
    return None


def _is_table_of_objects(path: Path) -> bool:
    if path.suffix.lower() in (".csv", ".tsv") and path.is_file():
        return has_shapes(header_in(path, ["image", *IMAGE_COLUMNS]))
    return path.suffix.lower() == ".jsonl" and path.stem.lower() in ("metadata", "labels")


def _read_shared_files(paths: Iterable[Path], root: Path, hints: Hints) -> Splits:
    """Read files that each describe many images, and whose names tell their splits."""
    sources: dict[str, Path] = {}
    for path in paths:
        words = re.findall("[A-Za-z]+", path.stem)
        split = next(filter(None, map(split_named, words)), "")
        if split in sources:
            raise UserError(
                f"{sources[split]} and {path} could both be the {split or 'train'} split; "
                "give one as --data"
            )
        sources[split] = path
    if "" in sources and "train" in sources:
        raise unclear_split(root, sources[""].name)

    splits: Splits = defaultdict(list)
    for split, path in sorted(sources.items()):
        if is_collection(path):
            records = _read_collection(path, root)
        else:
            records = read_annotated_table(str(path), hints)
        for name, some in ({split: records} if split else _by_split(records, path)).items():
            splits[name] += some

    named = {record.image for records in splits.values() for record in records}
    homes = {image.parent for image in named if isinstance(image, Path)}
    beside = [path for home in sorted(homes) if home.is_dir() for path in files.visible(home)]
    unlisted = [path for path in beside if is_image(path) and path not in named]
    warn_of(unlisted, "image(s) are not used, as the labels do not list them")
    return splits


def _split_lists(folder: Path) -> dict[str, Path]:
    """Return the file in ImageSets/ that lists each split's images."""
    if (folder / "Main").is_dir():
        folder = folder / "Main"
    lists = {}
    for path in reversed(files.visible(folder)):
        split = split_named(path.stem)
        if split:
            lists[split] = path

    if "train" not in lists and (folder / "trainval.txt").is_file():
        lists.pop("val", None)  # it is part of trainval
        return {"train": folder / "trainval.txt"} | lists
    return lists


def _as_listed(records: dict[str, Annotated], lists: dict[str, Path], pairing: Pairing) -> Splits:
    splits: Splits = defaultdict(list)
    for split, path in lists.items():
        for number, line in enumerate(files.read_text(path).split("\n"), 1):
            key = files.composed(line.strip().replace("\\", "/"))
            if key:
                record = records.get(key) or without_image(key, f"{path}, line {number}", pairing)
                is_carpk = record.where.endswith(".txt") and not record.in_fractions
                splits[split].append(dataclasses.replace(record, official=is_carpk))
    return splits


def _read_slides(root: Path, folders: list[Path], hints: Hints) -> Splits:
    """Read a folder for each slide or session, each with its own images and labels."""
    splits: Splits = defaultdict(list)
    unread = []
    for folder in folders:
        inside = _read_folder(folder, hints)
        if not inside:
            unread.append(folder)
        for split, records in inside.items():
            for record in records:
                record.name = f"{folder.name}/{record.name}"
            splits[split] += records

    for folder in unread:
        if splits and any(map(is_image, files.walk(folder))):
            raise UserError(f"{root}: {folder.name}/ has images but no labels, unlike the others")
    return splits
