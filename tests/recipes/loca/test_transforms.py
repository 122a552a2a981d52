import numpy as np
import torch
from PIL import Image

from recipes.loca import data
from recipes.loca.model import LocaConfig
from recipes.loca.scene import Scene


def test_augmenting_a_batch_is_augmenting_its_samples(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).save(
        tmp_path / "a.png"
    )
    scenes = [
        Scene("a", tmp_path / "a.png", "", np.array([[9.0, 20]]), np.array([[4.0, 14, 14, 26]]))
    ]
    batches = []
    for on_device in (False, True):
        torch.manual_seed(0)
        dataset = data.CountingDataset(
            scenes, LocaConfig(image_size=32), 3, (0.5, 0.8), on_device=on_device
        )
        batches.append(data.collate([dataset[0] for _ in range(12)]))
    early, late = batches
    assert late["inputs"]["images"].dtype == torch.uint8
    assert {len(layout.flipped) for layout in late["layouts"]} == {1, 4}
    torch.testing.assert_close(data.augmented(late), early)
