import pytest
import torch

from common.errors import UserError
from recipes.vltvg import data
from recipes.vltvg.query import checked
from recipes.vltvg.readers import Layout, read_dataset, read_inputs

from . import layouts


def load(source, skip_bad=False, **layout):
    return data.select(read_dataset(str(source), Layout(**layout)), "val", str(source), skip_bad)


def assert_expected(queries):
    found = [(q.name.rpartition("/")[2], q.phrase, pytest.approx(q.box)) for q in queries]
    assert found == layouts.EXPECTED
    assert {query.size for query in queries} == {layouts.SIZE}
    assert len({query.picture_id for query in queries}) == 2


@pytest.mark.parametrize(
    ("dataset", "images"),
    [
        *(
            (name, "data/other/images/mscoco/images/train2014")
            for name in ("unc", "unc+", "gref", "gref_umd")
        ),
        ("referit", "data/referit/images"),
        ("flickr", "data/Flickr30k/flickr30k-images"),
    ],
)
def test_index_files(dataset, images, tmp_path):
    assert_expected(load(layouts.index(tmp_path, dataset, images=images)))
    assert_expected(load(tmp_path / "split" / "data" / dataset / f"{dataset}_val.pth"))


@pytest.mark.parametrize("inner", ["", "refcocog", "refcocog/refs(umd).p"])
def test_the_original_release(inner, tmp_path):
    assert_expected(load(layouts.refs(tmp_path) / inner))


@pytest.mark.parametrize("layout", [layouts.hub_paths, layouts.hub_pixels])
def test_both_families_of_hub_parquet(layout, tmp_path):
    assert_expected(load(layout(tmp_path)))


def centred(box):
    x, y, w, h = layouts.xywh(box)
    return f"{(x + w / 2) / 60},{(y + h / 2) / 40},{w / 60},{h / 40}"


@pytest.mark.parametrize(
    ("header", "cells", "layout"),
    [
        ("Xmin,Ymin,Xmax,Ymax", lambda box: str(box)[1:-1], {}),
        ("left,top,width,height", lambda box: str(layouts.xywh(box))[1:-1], {}),
        ("bbox_xywh", lambda box: f'"{layouts.xywh(box)}"', {}),
        ("box", lambda box: " ".join(map(str, box)), {"box_format": "xyxy"}),
        ("x,y,w,h", centred, {"box_format": "cxcywh", "relative_boxes": True}),
    ],
)
def test_a_box_convention_follows_from_columns_or_is_declared(header, cells, layout, tmp_path):
    assert_expected(load(layouts.table(tmp_path, header, cells), **layout))


def test_a_box_convention_is_never_guessed(tmp_path):
    with pytest.raises(UserError, match="pass --box_format"):
        load(layouts.table(tmp_path, "bbox", lambda box: f'"{box}"'))
    with pytest.raises(UserError, match="holds xyxy boxes, but --box_format is xywh"):
        load(layouts.table(tmp_path), box_format="xywh")


def test_a_list_of_phrases_survives_a_csv_file(tmp_path):
    table = layouts.table(tmp_path)
    table.write_text(
        "image,captions,x,y,w,h\na.png,\"['cup', 'mug']\",1,1,9,9\na.png,[sic] cup [left],1,1,9,9"
    )
    assert [query.phrase for query in load(table)] == ["cup", "mug", "[sic] cup [left]"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a.png,,1,1,9,9", "the phrase is empty"),
        ("a.png,\u200b,1,1,9,9", "the phrase is empty"),
        ("a.png,cup,1,1,90,9", r"the box .* lies outside a\.png, which is 60x40"),
        ("a.png,cup,9,1,9,9", "the box .* has no area"),
        ("a.png,cup,0.1,0.1,0.5,0.5", "the box .* --relative_boxes"),
        ("a.png,cup,1,1,9,", "expected a number"),
        ("a.png,cup,1,1,9,inf", "the box .* is not finite"),
        ("gone.png,cup,1,1,9,9", r".*gone\.png: no such file"),
    ],
)
def test_a_bad_row_is_named_or_skipped(row, message, tmp_path):
    table = layouts.table(tmp_path)
    table.write_text(f"{table.read_text('utf-8')}\n{row}", encoding="utf-8")
    with pytest.raises(UserError, match=rf"val\.csv, line 6: {message}"):
        load(table)
    assert_expected(load(table, skip_bad=True))


def test_a_bad_row_of_an_index_is_named(tmp_path):
    layouts.pictures(tmp_path)
    torch.save([("a.png", [1, 1, 9, 9], "cup"), ("a.png", "cup")], tmp_path / "flickr_val.pth")
    with pytest.raises(UserError, match=r"flickr_val\.pth, row 2: expected \(image"):
        load(tmp_path)


def test_one_of_several_datasets_must_be_chosen(tmp_path):
    layouts.index(layouts.index(tmp_path), "unc+", ("val", "testA"))
    with pytest.raises(UserError, match=r"holds unc, unc\+: choose with --dataset"):
        load(tmp_path)
    assert read_dataset(str(tmp_path), Layout("unc+")).keys() == {"val", "testA"}


def test_pictures_may_be_anywhere(tmp_path):
    table = layouts.table(tmp_path / "labels")
    assert_expected(load(table, image_root=str((table.parent / "images").rename(tmp_path / "far"))))


def test_validation_shares_no_picture_with_training_and_is_never_test_data(tmp_path):
    splits = read_dataset(str(layouts.index(tmp_path, splits=("train", "testA"))), Layout())
    train, val = data.train_and_val(splits, ("train", "val"), "", 1, False)
    assert len(train) + len(val) == 4 and {q.name for q in train}.isdisjoint(q.name for q in val)
    with pytest.raises(UserError, match="on test data"):
        data.train_and_val(splits, ("train", "testA"), "", 1, False)


def test_inputs_to_predict_on(tmp_path):
    table = layouts.table(tmp_path)

    def pairs(source, *phrases):
        return [
            (q.name, q.phrase) for q in checked(read_inputs(str(source), phrases, Layout()), False)
        ]

    assert pairs(table) == [row[:2] for row in layouts.EXPECTED]
    assert (
        pairs(table, "cat")
        == pairs(tmp_path / "images", "cat")
        == [("a.png", "cat"), ("b é.png", "cat")]
    )
    with pytest.raises(UserError, match="say what to find with --phrase"):
        pairs(tmp_path / "images" / "a.png")
    with pytest.raises(UserError, match=r"a\.png: the phrase is empty"):
        pairs(tmp_path / "images" / "a.png", "cat", " ")
