"""NTU RGB+D, NW-UCLA, UWA3D II and UTD-MHAD, recognised anywhere by their clips' names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from common import files
from common.video import is_video

from . import catalog
from .clip import Clip, Collection, Stream
from .config import Framing

NTU_ID = re.compile(r"S(\d{3})C(\d{3})P(\d{3})R\d{3}A(\d{3})")
_NTU = re.compile(
    rf"(?P<id>{NTU_ID.pattern})(?P<kind>(?i:_rgb|_ir|_rgb\.\w+|_ir\.\w+|\.skeleton|))"
)
_NW_UCLA = re.compile(r"a(\d\d)_s(\d\d)_e\d\d")
_UWA3D = re.compile(r"a(\d\d)_s(\d\d)_v(\d\d)_e\d\d")
_UTD_MHAD = re.compile(r"(a(\d\d?)_s(\d)_t\d)_(color\.avi|(?:depth|skeleton|inertial)\.mat)")
_NW_UCLA_ENDINGS = {"rgb": "rgb.jpg", "depth": "depth_vis.jpg", "skeleton": "skeletons.txt"}


def is_clip_folder(path: Path) -> bool:
    """These hold nothing but frames, millions in all, so the search does not enter them."""
    return any(pattern.fullmatch(path.name) for pattern in (_NTU, _NW_UCLA, _UWA3D))


def is_named_as_benchmark(path: Path) -> bool:
    return is_clip_folder(path) or bool(_UTD_MHAD.fullmatch(path.name))


def ntu_split(name: str, protocol: str) -> str | None:
    """Return the split of the NTU clip with this id, or None if it is no part of the protocol."""
    setup, camera, performer, action = map(int, re.findall(r"[SCPA](\d{3})", name))
    last_setup, last_action = (17, 60) if protocol.startswith("ntu60") else (999, 120)
    if setup > last_setup or not 1 <= action <= last_action:
        return None
    return "train" if catalog.ntu_trains_on(protocol, setup, camera, performer) else "test"


def read_benchmark(paths: Sequence[Path], protocol: str) -> Collection | None:
    """Return the benchmark that these files and frame folders belong to, if any."""
    for reader in (partial(_ntu, protocol=protocol), _nw_ucla, _uwa3d, _utd_mhad):
        found = reader(paths)
        if found.clips or found.notes:
            return found
    return None


class _Joined:
    """Streams joined by their clip's id, never by their place in a list."""

    def __init__(self) -> None:
        self.clips: dict[str, Clip] = {}
        self.repeats: list[Path] = []

    def add(
        self, name: str, modality: str, stream: Stream, label: str, trains: bool, subject: int
    ) -> None:
        split = "train" if trains else "test"
        clip = self.clips.setdefault(name, Clip(name, name, {}, label, split, str(subject)))
        if clip.streams.setdefault(modality, stream) is not stream:
            self.repeats.append(stream.path)

    def collection(
        self, classes: tuple[str, ...], framing: Framing, protocol: str, notes: Sequence[str] = ()
    ) -> Collection:
        notes = list(notes)
        if self.repeats:
            notes.append(f"ignored {len(self.repeats)} second copies, such as {self.repeats[0]}")
        clips = [self.clips[name] for name in sorted(self.clips)]
        return Collection(clips, classes, framing, protocol, notes)


def _matching(
    pattern: re.Pattern[str], paths: Sequence[Path]
) -> Iterator[tuple[Path, re.Match[str]]]:
    for path in paths:
        match = pattern.fullmatch(path.name)
        if match:
            yield path, match


def _ntu(paths: Sequence[Path], protocol: str) -> Collection:
    classes = catalog.NTU[: 60 if protocol.startswith("ntu60") else 120]
    notes = []

    # Folders of extracted frames have no suffix, and so come before their videos.
    by_kind = defaultdict(list)
    for path, match in sorted(_matching(_NTU, paths), key=lambda pair: pair[0].suffix):
        kind = match["kind"].lower()[1:].partition(".")[0]
        if not kind and path.is_dir():
            kind = "depth" if any(path.glob("MDepth-*")) else "full depth"
        if path.is_dir() or kind == "skeleton" or is_video(path):
            by_kind[kind].append((path, match))

    full_depth = by_kind.pop("full depth", [])
    if not by_kind["depth"]:
        by_kind["depth"] = full_depth
    elif full_depth:
        notes.append(
            f"using masked depth, and not the {len(full_depth)} other depth folder(s), "
            f"such as {full_depth[0][0]}"
        )

    joined = _Joined()
    beyond = set()
    for modality, found in by_kind.items():
        for path, match in found:
            name = match["id"]
            split = ntu_split(name, protocol)
            if split is None:
                beyond.add(name)
                continue
            performer, action = map(int, match.groups()[3:5])
            label = classes[action - 1]
            joined.add(name, modality, Stream(path), label, split == "train", performer)

    if beyond:
        notes.append(f"left out {len(beyond)} clip(s) that are not part of --protocol {protocol}")
    return joined.collection(classes, "ntu", protocol, notes)


def _nw_ucla(paths: Sequence[Path]) -> Collection:
    joined = _Joined()
    for path, match in _matching(_NW_UCLA, paths):
        action, subject = map(int, match.groups())
        label = catalog.NW_UCLA.get(action)
        view = re.fullmatch(r"view_(\d)", path.parent.name)
        if not (view and label and path.is_dir()):
            continue

        name = f"{view[0]}/{path.name}"
        file_names = [file.name.lower() for file in files.visible(path)]
        for modality, ending in _NW_UCLA_ENDINGS.items():
            if any(file_name.endswith(ending) for file_name in file_names):
                joined.add(name, modality, Stream(path, ending), label, view[1] != "3", subject)

    classes = tuple(catalog.NW_UCLA.values())
    return joined.collection(classes, "nw_ucla", "views 1 and 2 train, 3 tests")


def _uwa3d(paths: Sequence[Path]) -> Collection:
    joined = _Joined()
    for path, match in _matching(_UWA3D, paths):
        action, subject, view = map(int, match.groups())
        kinds = re.findall(r"rgb|depth", str(path.absolute().parent).lower())
        if kinds and path.is_dir() and 1 <= action <= len(catalog.UWA3D):
            label = catalog.UWA3D[action - 1]
            joined.add(path.name, kinds[-1], Stream(path), label, view > 2, subject)

    return joined.collection(catalog.UWA3D, "uwa3d", "views 3 and 4 train, 1 and 2 test")


def _utd_mhad(paths: Sequence[Path]) -> Collection:
    joined = _Joined()
    for path, match in _matching(_UTD_MHAD, paths):
        name, action, subject = match[1], int(match[2]), int(match[3])
        modality = Path(match[4]).stem.replace("color", "rgb")
        if 1 <= action <= len(catalog.UTD_MHAD):
            label = catalog.UTD_MHAD[action - 1]
            joined.add(name, modality, Stream(path), label, subject % 2 == 1, subject)

    present = {clip.label for clip in joined.clips.values()}
    classes = tuple(name for name in catalog.UTD_MHAD if name in present)
    return joined.collection(classes, "utd_mhad", "odd subjects train, even ones test")
