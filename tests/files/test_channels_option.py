import numpy as np
import tifffile
from PIL import Image

from tests.support import jobs
from tests.support.outputs import read


def test_an_export_remembers_its_channels(tmp_path):
    flags = "recipes.image_classification", "--config", "smoke"
    run = jobs.run(*flags, "--max_steps", 1, "--channels", 2, output=tmp_path / "run")

    planes = np.random.default_rng(0).integers(0, 256, (5, 32, 32), dtype=np.uint8)
    (tmp_path / "new").mkdir()
    tifffile.imwrite(tmp_path / "new/a.tif", planes, photometric="minisblack")
    Image.fromarray(np.dstack(planes[[4, 1, 3]])).save(tmp_path / "new/b.png")

    predicting = "--mode", "predict", "--weights", run / "final", "--input", tmp_path / "new"
    out = jobs.run(*flags, *predicting, output=tmp_path / "out")
    first, second = read(out, "predictions.jsonl")
    assert first["probability"] == second["probability"]
