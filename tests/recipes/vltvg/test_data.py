import logging
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_convert, masks_to_boxes

from recipes.vltvg import data, demo, phrases, text
from recipes.vltvg.model import VltvgConfig
from recipes.vltvg.query import Query
from recipes.vltvg.readers import Layout, read_dataset
from recipes.vltvg.transforms import Augmentation


@pytest.mark.parametrize(
    ("phrase", "mirrored"),
    [
        ("left of the right one", "right of the left one"),
        ("Leftmost guy, bottomright, FARLEFT", "Rightmost guy, bottomleft, FARRIGHT"),
        ("bright upright lamp by the leftovers", "bright upright lamp by the leftovers"),
    ],
)
def test_mirroring_exchanges_sides_only(phrase, mirrored):
    assert (phrases.mirror(phrase), phrases.mirror(mirrored)) == (mirrored, phrase)


def test_words_of_position():
    assert all(
        map(
            phrases.names_a_position,
            ["top shelf", "topmost", "2nd from Left", "middle one", "bottomrow"],
        )
    )
    assert not any(map(phrases.names_a_position, ["laptop", "stop sign", "bright toppings"]))


def samples(phrase, tmp_path, on_device=False):
    """Yield augmented samples of a white box in the left half of a black picture."""
    picture, box = Image.new("RGB", (200, 150)), (10, 40, 70, 110)
    picture.paste("white", box)
    picture.save(tmp_path / "a.png")
    _, tokenizer = text.tiny_bert(["left right box"])
    model = SimpleNamespace(tokenizer=tokenizer, config=VltvgConfig(image_size=128))
    dataset = data.TrainingSet(
        [Query("a", tmp_path / "a.png", "", phrase, box)], model, Augmentation(), on_device
    )
    random.seed(0)
    torch.manual_seed(0)
    for _ in range(60):
        sample = dataset[0]
        yield sample, tokenizer.decode(sample["tokens"][0], skip_special_tokens=True)


def test_the_box_follows_its_pixels_through_every_augmentation(tmp_path):
    shapes = []
    for sample, _ in samples("box", tmp_path):
        grey = sample["image"][:1].float()
        drawn = masks_to_boxes(grey > 0.6 * grey.max())[0] + torch.tensor([0, 0, 1, 1])
        torch.testing.assert_close(
            box_convert(sample["target"] * 128, "cxcywh", "xyxy"), drawn, rtol=0, atol=1
        )
        shapes.append(float(sample["region"][2] / sample["region"][3]))
    assert 15 < sum(abs(shape - 0.75) > 0.02 for shape in shapes) < 45  # about half were cropped


def test_jittering_a_batch_is_jittering_its_samples(tmp_path):
    early, late = (
        data.collate([sample for sample, _ in samples("box", tmp_path, flag)])
        for flag in (False, True)
    )
    assert not torch.equal(late["inputs"]["images"], early["inputs"]["images"])
    torch.testing.assert_close(data.augmented(late), early["inputs"], rtol=0, atol=0)


def test_a_phrase_of_position_stays_true_and_is_never_cropped(tmp_path):
    seen = set()
    for sample, phrase in samples("left box", tmp_path):
        _, left, height, width = sample["region"].tolist()
        assert phrase == (
            "left box" if sample["target"][0] * 128 < left + width / 2 else "right box"
        )
        assert height / width == pytest.approx(0.75, abs=0.01)
        seen.add(phrase)
    assert len(seen) == 2


def test_long_phrases_are_cut_and_counted(caplog, monkeypatch):
    monkeypatch.setattr(text, "log", logging.getLogger("cuts"))
    _, tokenizer = text.tiny_bert(["a b"])
    short, long, odd = text.tokenize(tokenizer, ["a", "a b " * 300, "\ud83d 猫"], 6)
    assert len(long) == 6 and (long[0], long[-1]) == (short[0], short[-1]) == (odd[0], odd[-1])
    assert "1 of 3 phrases were cut to 6 tokens" in caplog.text


def test_shuffling_leaves_no_box_its_own_phrase():
    queries = [Query("a", None, "", str(number), (number, 0, 9, 9)) for number in range(7)]
    shuffled = data.shuffle_phrases(queries, 0)
    assert sorted(q.phrase for q in shuffled) == [q.phrase for q in queries]
    assert all(
        new.box == old.box and new.phrase != old.phrase
        for new, old in zip(shuffled, queries, strict=True)
    )


def test_the_demos_held_out_scenes_are_new_and_have_distractors(tmp_path):
    demo.generate(tmp_path, 20, 30)
    splits = read_dataset(str(tmp_path), Layout())
    train, val, test = (data.select(splits, name, "", False) for name in ("train", "val", "test"))
    assert {q.picture_id for q in train}.isdisjoint(q.picture_id for q in val + test)
    assert set(np.unique([q.picture_id for q in val + test], return_counts=True)[1]) == {
        demo.HELD_OUT_SHAPES
    }
    assert len({(q.picture_id, q.phrase) for q in val + test}) == 60
