"""The commands and Python examples of the README and the docs, and the files that they name."""

import re
import shlex
import shutil

from PIL import Image

from recipes.actionmae import demo as action_demo
from recipes.loca import demo as counting_demo
from recipes.smde import demo as depth_demo

from . import own_data, videos
from .launching import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(
    r"^```(\w*)\n(.*?)^```$|`((?:python|accelerate launch) [^`]+|recipes/\w+\.py -[^`]+)`",
    re.M | re.S,
)
_SCRIPT = re.compile(
    r"(?:recipes[/.])(\w+_(?:counting|grounding|estimation|recognition|classification))(?:\.py)?"
)


def examples(page):
    """Yield ("python", code), or ("bash", words) for each command, also those inside sentences."""
    for language, block, inline in _BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            yield language, block
        elif language == "bash" or inline:
            for line in (inline.replace("\n", " ") or block.replace("\\\n", " ")).splitlines():
                if words := shlex.split(line.replace("$k", "1"), comments=True):
                    yield "bash", words


def recipe_call(words):
    """Return the script that a command runs, and its flags; or None."""
    for place, word in enumerate(words):
        if found := _SCRIPT.fullmatch(word):
            return found[1], words[place + 1 :]
    return None


def furnish(home):
    """Write small stand-ins for the user's own files that the pages name."""
    counting_demo.generate(home / "shapes", 2, 1)
    for name in ("photo.jpg", "slide.png", "cat.jpg", "new_images/a.jpg", "photos/a.jpg"):
        (home / name).parent.mkdir(exist_ok=True)
        Image.open(next(home.glob("shapes/*/train_0.jpg"))).resize((160, 128)).save(home / name)

    own_data.boxed(home / "my_images", 12)
    own_data.classes(home / "pets", 40)
    own_data.phrases(home, range(100))
    depth_demo.generate(home / "recordings", 6, 2, 3)

    action_demo.generate(home / "my_clips", 48, 6)
    shutil.copy(next(home.glob("my_clips/**/*.skeleton")), home / "clip.skeleton")
    for name in ("clip.mp4", "session.mp4", "drive.mp4", "videos/a.mp4", "videos/b.mp4"):
        videos.numbered(home / name, 3 if name == "drive.mp4" else 30)

    cues = (
        "1\n00:00:00,000 --> 00:00:02,000\n{0} grey\n\n2\n00:00:02,000 --> 00:00:04,000\n{0} red\n"
    )
    for number in range(10):
        path = videos.numbered(home / "my_videos" / f"{number}.mp4", 40 + number)
        path.with_suffix(".srt").write_text(cues.format(number))
    shutil.copytree(ROOT / "accelerate_configs", home / "accelerate_configs")
