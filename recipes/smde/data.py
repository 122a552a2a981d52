"""Frames as the model sees them: checked, resized, augmented and batched."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device
from PIL import Image
from torch.utils.data import default_collate

from common.cache import ArrayCache, stamp
from common.errors import UserError
from common.inspecting import content_digests
from common.samples import check_all, digest, usable

from . import sanity, transforms
from .camera import Camera, rig_ratio
from .config import DepthConfig
from .frame import Frame, check, check_with_truth, inspect_pictures
from .hints import load_hints, require_opencv
from .labels import read_classes, with_labels
from .model import Needs
from .splits import FrameSplitter
from .transforms import Augmentation, to_bytes, to_floats
from .truth import has_truth, in_metres, inspect_truths

log = logging.getLogger(__name__)


def usual_camera(frames: Sequence[Frame]) -> Camera:
    """Return the camera of most frames of the first dataset, which the model's metres refer to."""
    cameras = Counter(frame.camera for frame in frames if frame.protocol == frames[0].protocol)
    camera = cameras.most_common(1)[0][0]
    if camera is None:
        raise _no_camera(next(frame for frame in frames if frame.camera is None))
    return camera


def usual_size(frames: Sequence[Frame], camera: Camera) -> str:
    """Return WIDTHxHEIGHT of most of the checked frames from a camera, or "" if there are none."""
    sizes = Counter(
        f"{frame.size[0]}x{frame.size[1]}" for frame in frames if frame.camera == camera
    )
    return sizes.most_common(1)[0][0] if sizes else ""


def every_nth(frames: Sequence[Frame], stride: int) -> list[Frame]:
    """Return the first frame of each sequence, and every `stride`-th after it."""
    positions: Counter[str] = Counter()
    kept = []
    for frame in frames:
        if positions[frame.sequence] % stride == 0:
            kept.append(frame)
        positions[frame.sequence] += 1

    if len(kept) < len(frames):
        log.warning(f"--frame_stride {stride} keeps {len(kept)} of {len(frames)} frames")
    return kept


def readable(frames: Sequence[Frame], sources: Sequence[str], skip_bad: bool) -> list[Frame]:
    """Return the frames whose image and `sources` decode."""
    inspected = inspect_pictures(frames, sources)
    return check_all(frames, lambda frame: check(frame, sources, inspected), skip_bad)


def readable_with_truth(frames: Sequence[Frame]) -> list[Frame]:
    """Return the frames of which both views and the ground truth decode, where they have them."""
    inspected = inspect_pictures(frames, ["other"])
    return check_all(frames, lambda frame: check_with_truth(frame, inspected), skip_bad=True)


def trainable(
    frames: Sequence[Frame], needs: Needs, skip_bad: bool, labels: str | None = None
) -> list[Frame]:
    """Return the frames that have what a model needs. Every process must make the same call."""
    if needs.hints:
        require_opencv()
    if needs.measured:
        frames = _measured(frames, required=not needs.sources, skip_bad=skip_bad)
    frames = checked(frames, needs.sources, skip_bad)
    if needs.labels:
        frames = with_labels(frames, labels, skip_bad)
    if "other" in needs.sources:
        sanity.require_rectified(frames)
    if "next" in needs.sources:
        sanity.warn_if_still(frames)
    return frames


def _measured(frames: Sequence[Frame], required: bool, skip_bad: bool) -> list[Frame]:
    """Check the ground truth to train on. Frames without any stay, unless it is `required`."""
    labelled = [frame for frame in frames if has_truth(frame)]
    if not labelled:
        raise UserError(f"{frames[0].where}: --supervision has `depth`, but no frame has any")
    if any(f.truth and f.truth.is_disparity and not f.truth.focal_baseline for f in labelled):
        raise UserError(f"{labelled[0].where}: its ground truth is disparity, and not in metres")
    if len(labelled) < len(frames):
        fate = "are left out" if required else "learn from their other views alone"
        log.warning(f"{len(frames) - len(labelled)} frame(s) have no measured depth, and {fate}")

    results = inspect_truths(labelled, "plain")
    usable(results, skip_bad)
    bad = {
        f.name for f, result in zip(labelled, results, strict=True) if isinstance(result, UserError)
    }
    return [frame for frame in (labelled if required else frames) if frame.name not in bad]


def checked(frames: Sequence[Frame], sources: Sequence[str], skip_bad: bool) -> list[Frame]:
    """Return the frames that can be warped from `sources`.

    The ends of a sequence serve only as neighbours.
    """
    neighbours = [name for name in sources if name != "other"]
    inner = [frame for frame in frames if all(getattr(frame, name) for name in neighbours)]
    if not inner:
        raise UserError(
            f"{frames[0].where}: learning from video needs sequences "
            "of over twice --frame_stride frames"
        )
    inspected = inspect_pictures(inner, sources)

    def check_warpable(frame: Frame) -> Frame:
        frame = check(frame, sources, inspected)
        if frame.camera is None:
            raise _no_camera(frame)
        if "other" in sources and frame.camera.baseline is None:
            raise UserError(
                f"{frame.where}: its camera file needs `baseline`, "
                "the metres between the two cameras"
            )
        return frame

    return check_all(inner, check_warpable, skip_bad)


def _no_camera(frame: Frame) -> UserError:
    return UserError(
        f"{frame.where}: no camera.yaml beside or above it, and no --camera. "
        "It needs `fx` in pixels, or `fov` in degrees"
    )


@dataclass
class TrainingSet:
    """A sample holds `image` and each source, plain and as `_aug`, and its camera's numbers.

    With `on_device` it holds a `recolouring` in place of the `_aug` views, which `to_floats` then
    makes for a whole batch.
    """

    frames: list[Frame]
    config: DepthConfig
    needs: Needs
    augmentation: Augmentation
    cache: Path | None = None
    on_device: bool = False
    validation: Sequence[Frame] = ()
    hint_cache: Path | None = None

    def __post_init__(self) -> None:
        self.names = [frame.name for frame in self.frames]
        self.fingerprint = digest(frame.checksum for frame in self.frames)

        asked = self.augmentation
        self.cropped = bool(asked.crop_height or asked.crop_width)
        self.crop = asked.crop_height or self.config.height, asked.crop_width or self.config.width
        self._check_augmentation()

    def _check_augmentation(self) -> None:
        asked, needs = self.augmentation, self.needs
        height, width = self.config.height, self.config.width
        rows, columns = self.crop

        if asked.min_zoom > asked.max_zoom:
            raise UserError("--min_zoom must not exceed --max_zoom")

        fits = rows <= int(height * asked.min_zoom) and columns <= int(width * asked.min_zoom)
        if self.cropped and not fits:
            raise UserError(
                f"the crop does not fit into {height}x{width} pixels at --min_zoom {asked.min_zoom}"
            )

        if any(side % needs.crop_multiple or side < needs.smallest_side for side in self.crop):
            raise UserError(
                f"this method trains on sides that are multiples of {needs.crop_multiple} "
                f"and at least {needs.smallest_side}, not on {rows}x{columns}"
            )

        if asked.mirror == "swap" and (needs.sources != ("other",) or needs.measured):
            raise UserError("--mirror swap goes only with training on stereo pairs alone")

    @functools.cached_property
    def contents(self) -> list[str]:
        """The digests of what an export counts as trained on."""

        def digests(*roles: str) -> set[str]:
            used = [role for role in roles if role in ("image", *self.needs.sources)]
            paths = dict.fromkeys(getattr(frame, role) for frame in self.frames for role in used)
            return set(filter(None, content_digests(list(paths))))

        # A validation frame next to a training frame is warped, but its depth is never learned.
        held_out = set(FrameSplitter().all_contents(self.validation))
        neighbours = digests("previous", "next") - held_out

        # A resume notices any change.
        more = {path for frame in self.frames for path in (frame.mask, frame.labels)}
        if self.needs.measured:
            more |= {frame.truth.path for frame in self.frames if frame.truth}
        labels = sorted(filter(None, content_digests(sorted(filter(None, more)))))
        in_order = digest([*(frame.content for frame in self.frames), *labels])
        return [*sorted(digests("image", "other") | neighbours), in_order]

    def examples(self, count: int, device: torch.device) -> dict[str, Any]:
        """Return a batch of samples from all over the set, without augmentation."""
        plain = dataclasses.replace(self, augmentation=Augmentation("none", "none"))
        indices = range(len(self))
        if self.needs.measured:
            indices = [index for index in indices if has_truth(self.frames[index])]  # type: ignore[assignment]
        samples = [plain[index] for index in indices[:: math.ceil(len(indices) / count)]]
        return to_floats(send_to_device(default_collate(samples), device))

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> dict[str, Any]:
        frame = self.frames[index]
        asked = self.augmentation
        assert frame.camera is not None

        # Mirrored, a pair's left view is its right one.
        mirrored = asked.mirror != "none" and random.random() < 0.5
        is_left = frame.is_left != mirrored
        paths = {name: getattr(frame, name) for name in ("image", *self.needs.sources)}
        if self._swaps_views(is_left, mirrored):
            paths = {"image": paths["other"], "other": paths["image"]}
            is_left = not is_left

        # Zoom, crop and mirror the views. The intrinsics follow.
        height, width = self.config.height, self.config.width
        top = left = 0
        if self.cropped:
            zooms = asked.min_zoom, asked.max_zoom
            height, width, top, left = transforms.draw_crop(height, width, self.crop, zooms)
        views = {
            name: self._load(frame, path, height, width, top, left) for name, path in paths.items()
        }
        intrinsics = frame.camera.matrix(height, width)
        intrinsics[0, 2] -= left
        intrinsics[1, 2] -= top
        if mirrored:
            flip = Image.Transpose.FLIP_LEFT_RIGHT
            views = {name: view.transpose(flip) for name, view in views.items()}
            intrinsics[0, 2] = self.crop[1] - 1 - intrinsics[0, 2]

        # All views get the same recolouring.
        style = asked.colour
        if frame.always_jitter and style != "none":
            style = "jitter"
        recolour = transforms.draw_colour(style)
        if not self.on_device:
            views |= {f"{name}_aug": recolour(view) for name, view in views.items()}
        views |= self._pyramid(views["image"])

        sample: dict[str, Any] = {name: to_bytes(view) for name, view in views.items()}
        sample["intrinsics"] = intrinsics
        sample |= self._rig(frame.camera, is_left, width)

        rows, columns = self.crop
        maps = self._maps(frame, height, width)
        if self.needs.hints:
            disparity = load_hints(frame, paths["image"], paths["other"], self.hint_cache)
            focal_baseline = frame.camera.fx * disparity.shape[1] * sample["baseline"].abs()
            hints = torch.where(disparity > 0, focal_baseline / disparity, 0)
            maps["hints"] = transforms.resize_map(hints, height, width, mirrored)
        if frame.labels:
            classes = read_classes(frame.labels)
            maps["labels"] = transforms.resize_map(classes, height, width, mirrored)
        for name, values in maps.items():
            values = values[None, top : top + rows, left : left + columns]
            sample[name] = values.flip(-1) if mirrored else values

        if self.needs.draws:
            sample["draws"] = torch.rand(self.needs.draws)
        if self.on_device:
            sample["recolouring"] = recolour
        return sample

    def _maps(self, frame: Frame, height: int, width: int) -> dict[str, torch.Tensor]:
        """Return any `usable` pixels and `measured` depth [H, W] of the zoomed image."""
        assert frame.camera is not None
        maps = {}
        if frame.mask:
            maps["usable"] = torch.tensor(np.asarray(frame.usable((width, height))) > 0)

        if self.needs.measured:
            maps["measured"] = torch.zeros(height, width)
            if frame.truth and has_truth(frame):
                depth = in_metres(torch.from_numpy(frame.truth.read()), frame.truth)
                # As with pairs, a longer lens or a zoom teaches a nearer depth.
                zoom = rig_ratio(frame.camera.fx, self.config.camera.fx) * width / self.config.width
                maps["measured"] = transforms.move_measurements(depth, height, width) / zoom
        return maps

    def _swaps_views(self, is_left: bool, mirrored: bool) -> bool:
        if self.needs.left_first:
            return not is_left
        return mirrored and self.augmentation.mirror == "swap"

    def _pyramid(self, image: Image.Image) -> dict[str, Image.Image]:
        """Return the halved copies `image_1`, `image_2` and so on."""
        levels = {}
        level = image
        for scale in range(1, self.needs.pyramid + 1):
            size = (level.width + 1) // 2, (level.height + 1) // 2
            source = level if self.needs.chained_pyramid else image
            level = source.resize(size, Image.Resampling.LANCZOS)
            levels[f"image_{scale}"] = level
        return levels

    def _rig(self, camera: Camera, is_left: bool, zoomed_width: int) -> dict[str, torch.Tensor]:
        """Return the signed `baseline` to the other camera, and what scales its disparities."""
        config = self.config

        # A longer lens, or a zoom, shows what the model's camera would see from nearer.
        # So the model is taught that nearer depth.
        baseline = (camera.baseline or 0.0) / rig_ratio(camera.fx, config.camera.fx)
        signed = -baseline if is_left else baseline
        numbers = {
            "baseline": signed * config.width / zoomed_width,
            "focal_baseline": camera.fx * config.width * baseline,  # no zoom, as in the original
            "baseline_ratio": rig_ratio(camera.baseline, config.camera.baseline),
        }
        return {name: torch.tensor(value) for name, value in numbers.items()}

    def _load(
        self, frame: Frame, path: Path, height: int, width: int, top: int, left: int
    ) -> Image.Image:
        """Return a view as resized to `height` and `width`, and cropped at `top` and `left`."""
        if not self.cropped:

            def resized() -> Image.Image:
                return frame.load(path).resize((width, height), frame.resample)

            return self._cached(frame, path, f"{height}x{width}", resized)

        # Resample only the part that is kept.
        image = self._cached(frame, path, "whole", lambda: frame.load(path))
        rows, columns = self.crop
        scale_x, scale_y = image.width / width, image.height / height
        right = min((left + columns) * scale_x, image.width)
        bottom = min((top + rows) * scale_y, image.height)
        box = left * scale_x, top * scale_y, right, bottom
        return image.resize((columns, rows), frame.resample, box)

    def _cached(
        self, frame: Frame, path: Path, form: str, make: Callable[[], Image.Image]
    ) -> Image.Image:
        if self.cache is None:
            return make()
        key = f"{path.resolve()} {form}"
        if frame.camera and frame.camera.lenses:
            key += f" {frame.camera} {frame.camera.lenses}"
        pixels = ArrayCache(self.cache).get(key, stamp([path]), lambda: np.asarray(make()))
        return Image.fromarray(pixels)


@dataclass
class EvaluationSet:
    """A sample holds `image` and each source at the model's size, and `truth` at its own."""

    frames: list[Frame]
    size: tuple[int, int]  # height, width
    sources: Sequence[str] = ()
    labelled: bool = False
    keeps_size: bool = False  # add the image as `unresized`, if it nearly has the model's size

    def __post_init__(self) -> None:
        self.names = [frame.name for frame in self.frames]
        self.fingerprint = digest(frame.checksum for frame in self.frames)
        self.contents = [frame.content for frame in self.frames]

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> dict[str, Any]:
        frame = self.frames[index]
        sample: dict[str, Any] = {"index": index}
        for name in ("image", *self.sources):
            sample[name] = self._load(frame, getattr(frame, name))

        if self.keeps_size:
            sample["unresized"] = sample["image"]
            ratios = [rig_ratio(*pair) for pair in zip(frame.size[::-1], self.size, strict=True)]
            if ratios == [1, 1]:
                sample["unresized"] = to_bytes(frame.load(frame.image))

        sample["truth"] = torch.zeros(0)
        if self.labelled and frame.truth:
            sample["truth"] = torch.from_numpy(frame.truth.read())
        return sample

    def _load(self, frame: Frame, path: Path) -> torch.Tensor:
        image = frame.load(path)
        if frame.resample == Image.Resampling.NEAREST:
            # The benchmarks' kind, without Pillow's half-pixel shift
            return F.interpolate(to_bytes(image)[None], self.size)[0]
        height, width = self.size
        return to_bytes(image.resize((width, height), frame.resample))


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Stack an `EvaluationSet`'s samples. Those whose size varies stay lists."""
    batch = {}
    for name in samples[0]:
        values = [sample[name] for sample in samples]
        batch[name] = values if name in ("truth", "unresized") else default_collate(values)
    return batch
