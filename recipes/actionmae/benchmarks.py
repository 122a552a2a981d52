"""NTU RGB+D, NW-UCLA, UWA3D II and UTD-MHAD, recognised by their clips' names wherever those were unpacked."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from common import files
from common.video import is_video

from . import catalog
from .clip import Clip, Collection, Stream

NTU_ID = re.compile(r"S(\d{3})C(\d{3})P(\d{3})R\d{3}A(\d{3})")
_NTU = re.compile(
    rf"(?P<id>{NTU_ID.pattern})(?P<kind>(?i:_rgb|_ir|_rgb\.\w+|_ir\.\w+|\.skeleton|))"
)
_NW_UCLA = re.compile(r"a(\d\d)_s(\d\d)_e\d\d")
_UWA3D = re.compile(r"a(\d\d)_s(\d\d)_v(\d\d)_e\d\d")
_UTD_MHAD = re.compile(r"(a(\d\d?)_s(\d)_t\d)_(color\.avi|depth\.mat|skeleton\.mat)")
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
    readers: list[Callable[[Sequence[Path]], Collection]] = [
        lambda p: _ntu(p, protocol),
        _nw_ucla,
        _uwa3d,
        _utd_mhad,
    ]
    return next(
        (found for reader in readers if (found := reader(paths)).clips or found.notes), None
    )


class _Joined:
    """Streams joined by their clip's id, never by their place in a list."""

    def __init__(self) -> None:
        self.clips: dict[str, Clip] = {}
        self.repeats: list[Path] = []

    def add(
        self, name: str, modality: str, stream: Stream, label: str, trains: bool, subject: int
    ) -> None:
        clip = self.clips.setdefault(
            name, Clip(name, name, {}, label, "train" if trains else "test", str(subject))
        )
        if clip.streams.setdefault(modality, stream) is not stream:
            self.repeats.append(stream.path)

    def in_order(self) -> list[Clip]:
        return [self.clips[name] for name in sorted(self.clips)]

    def notes(self) -> list[str]:
        return [
            f"ignored {len(self.repeats)} second copies, such as {path}"
            for path in self.repeats[:1]
        ]


def _matching(
    pattern: re.Pattern[str], paths: Sequence[Path]
) -> Iterator[tuple[Path, re.Match[str]]]:
    return ((path, match) for path in paths if (match := pattern.fullmatch(path.name)))


def _ntu(paths: Sequence[Path], protocol: str) -> Collection:
    classes = catalog.NTU[: 60 if protocol.startswith("ntu60") else 120]
    by_kind = defaultdict(list)
    for path, match in sorted(
        _matching(_NTU, paths), key=lambda pair: pair[0].suffix
    ):  # extracted frames first
        kind = match["kind"].lower()[1:].partition(".")[0]
        if path.is_dir():
            kind = kind or ("depth" if any(path.glob("MDepth-*")) else "full depth")
        elif kind != "skeleton" and not is_video(path):
            continue
        by_kind[kind].append((path, match))
    full, notes = by_kind.pop("full depth", []), []
    if not by_kind["depth"]:
        by_kind["depth"] = full
    elif full:
        notes.append(
            f"using masked depth, and not the {len(full)} other depth folder(s), such as {full[0][0]}"
        )
    joined, beyond = _Joined(), set()
    for modality, found in by_kind.items():
        for path, match in found:
            split = ntu_split(match["id"], protocol)
            if split is None:
                beyond.add(match["id"])
                continue
            performer, action = map(int, match.groups()[3:5])
            joined.add(
                match["id"],
                modality,
                Stream(path),
                classes[action - 1],
                split == "train",
                performer,
            )
    notes += (
        [f"left out {len(beyond)} clip(s) that are not part of --protocol {protocol}"]
        if beyond
        else []
    )
    return Collection(joined.in_order(), classes, "ntu", protocol, notes + joined.notes())


def _nw_ucla(paths: Sequence[Path]) -> Collection:
    joined = _Joined()
    for path, match in _matching(_NW_UCLA, paths):
        view, label = (
            re.fullmatch(r"view_(\d)", path.parent.name),
            catalog.NW_UCLA.get(int(match[1])),
        )
        if view and label and path.is_dir():
            names = [file.name.lower() for file in files.visible(path)]
            for modality, ending in _NW_UCLA_ENDINGS.items():
                if any(name.endswith(ending) for name in names):
                    stream = Stream(path, ending)
                    joined.add(
                        f"{view[0]}/{path.name}",
                        modality,
                        stream,
                        label,
                        view[1] != "3",
                        int(match[2]),
                    )
    classes = tuple(catalog.NW_UCLA.values())
    return Collection(
        joined.in_order(), classes, "nw_ucla", "views 1 and 2 train, 3 tests", joined.notes()
    )


def _uwa3d(paths: Sequence[Path]) -> Collection:
    joined = _Joined()
    for path, match in _matching(_UWA3D, paths):
        action, subject, view = map(int, match.groups())
        kinds = re.findall(r"rgb|depth", str(path.absolute().parent).lower())
        if kinds and path.is_dir() and 1 <= action <= len(catalog.UWA3D):
            joined.add(
                path.name, kinds[-1], Stream(path), catalog.UWA3D[action - 1], view > 2, subject
            )
    return Collection(
        joined.in_order(),
        catalog.UWA3D,
        "uwa3d",
        "views 3 and 4 train, 1 and 2 test",
        joined.notes(),
    )


def _utd_mhad(paths: Sequence[Path]) -> Collection:
    joined = _Joined()
    for path, match in _matching(_UTD_MHAD, paths):
        action, subject, modality = (
            int(match[2]),
            int(match[3]),
            match[4][:-4].replace("color", "rgb"),
        )
        if 1 <= action <= len(catalog.UTD_MHAD):
            joined.add(
                match[1],
                modality,
                Stream(path),
                catalog.UTD_MHAD[action - 1],
                subject % 2 == 1,
                subject,
            )
    present = {clip.label for clip in joined.clips.values()}
    classes = tuple(name for name in catalog.UTD_MHAD if name in present)
    return Collection(
        joined.in_order(), classes, "utd_mhad", "odd subjects train, even ones test", joined.notes()
    )
