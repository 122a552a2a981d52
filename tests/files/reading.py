"""Each recipe's readers, from `--data` to plain values."""

from pathlib import Path

from common.annotations import Hints
from recipes.comma import checks
from recipes.comma.readers import read_dataset as read_narration
from recipes.loca.readers import read_dataset as read_counting
from recipes.loca.scene import Scene, check_each
from recipes.smde.readers import Reading, read_data
from recipes.vltvg.query import checked
from recipes.vltvg.readers import Layout
from recipes.vltvg.readers import read_dataset as read_grounding

CASES = Path(__file__).parent / "cases"


def scenes(source, category=None, **hints):
    """Return each image's checked scene by its stem, or its problem."""
    splits = read_counting(str(source), category, hints=Hints(**hints))
    read = [scene for split in splits.values() for scene in split]
    pairs = zip(read, check_each(read), strict=True)
    return {
        Path(scene.name).stem.rpartition("-")[2]: found if isinstance(found, Scene) else str(found)
        for scene, found in pairs
    }


def counts(source, category=None, **hints):
    found = scenes(source, category, **hints)
    return {name: s if isinstance(s, str) else len(s.points) for name, s in found.items()}


def queries(source):
    splits = read_grounding(str(source), Layout())
    return [(q.phrase, q.box) for split in splits.values() for q in checked(split, False)]


def captions(source):
    splits = checks.within_videos(read_narration(str(source), None, None, False), False)
    return [caption for video in splits["train"].videos for caption in video.captions()]


def frames(source, scratch, **how):
    reading = Reading(**{"depth_scale": None} | how)
    return [frame for split in read_data(str(source), reading, scratch).values() for frame in split]
