"""Which samples are trained on and which are scored."""

import pytest

from common import files
from common.errors import UserError
from common.provenance import Provenance
from common.samples import hold_out
from common.split_names import split_named
from common.splits import Splitter
from common.tables import read_table, without_splits

SPLITTER = Splitter(lambda path: path.name, lambda path: [path])
OFFICIAL = Splitter(lambda path: path.name, lambda path: [path], benchmark=True)


@pytest.fixture
def written(tmp_path):
    def write(prefix, contents):
        paths = [tmp_path / f"{prefix}{number}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_text(str(content))
        return paths

    return write


def trained_on(paths):
    model = Provenance()
    model.add_samples(SPLITTER.all_contents(paths))
    return model


def table_splits(folder, text):
    (folder / "t.csv").write_text(text)
    return [row.split for row in read_table(str(folder / "t.csv"))]


@pytest.mark.parametrize(
    "name", ["test", "Test_set", "testset", "test-images", "Testing Data", "test2017", "2_test"]
)
def test_a_split_in_its_usual_spellings(name):
    assert split_named(name) == "test"


@pytest.mark.parametrize(
    "name", ["test_tube", "train_station", "contest", "valley", "devices", "images", ""]
)
def test_a_word_that_only_holds_a_splits_name(name):
    assert split_named(name) is None


@pytest.mark.parametrize("column", ["split", "subset", "Set", "used for"])
def test_a_column_of_any_name_marks_splits(column, tmp_path):
    assert table_splits(tmp_path, f"image,{column}\na.png,Training\nb.png,test\nc.png,dev") == [
        "train",
        "test",
        "val",
    ]


def test_folders_in_a_tables_paths_mark_splits_unless_all_rows_share_them(tmp_path):
    assert table_splits(tmp_path, "image\nx/train/a.png\nx\\test\\b.png") == ["train", "test"]
    assert table_splits(tmp_path, "image\nval2017/a.png\nval2017/b.png") == [None, None]
    assert table_splits(tmp_path, "image,split\ntest/a.png,train\ntrain/b.png,val") == [
        "train",
        "val",
    ]


def test_a_class_may_be_named_train(tmp_path):
    assert table_splits(tmp_path, "image,label\na.png,train\nb.png,train\nc.png,bus") == [None] * 3
    assert (
        table_splits(tmp_path, "image,status,kind\na,valid,train\nb,valid,bus\nc,invalid,car")
        == [None] * 3
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,set\na,train\nb,test\nc,holdout", "line 4: split `holdout` is not"),
        ("image,use\na,learn\nb,learn\nc,test", "line 2: split `learn` is not"),
        ("image,subset\na,train\nb,held\nc,held", "line 3: split `held` is not"),
        ("image,split\na,train\nb,test\nc,", "line 4: the split is empty"),
        (
            "image,fold1,fold2\na,train,val\nb,val,train",
            "fold1 and fold2 all hold splits; choose one with --columns",
        ),
        ("image,is_test\na,0\nb,1", "the column `is_test` marks a split"),
        ("image\ntrain/a\nholdout/b", "holdout/b is beside the training split"),
    ],
)
def test_an_unclear_split_is_refused_except_in_inputs(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        table_splits(tmp_path, text)
    with without_splits():
        assert set(table_splits(tmp_path, text)) == {None}


def test_split_folders_at_any_depth(tmp_path):
    names = ["cats/test_set/1.png", "cats/train/2.png", "more/val/dogs/3.png", "train/train/4.png"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    found = [(row.split, row.values["label"]) for row in read_table(str(tmp_path))]
    assert found == [("test", "cats"), ("train", "cats"), ("val", "dogs"), ("train", "train")]


def test_links_add_no_file_twice(tmp_path):
    for name in ("data/b/1", "data/c/2", "elsewhere/3"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    links = {
        "latest": ".",
        "b/up": "..",
        "b/top": "../..",
        "a": "c",
        "c/b": "../b",
        "x": "../elsewhere",
        "y": "x",
    }
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(target)
    found = [
        path.relative_to(tmp_path / "data").as_posix() for path in files.walk(tmp_path / "data")
    ]
    assert found == ["b/1", "c/2", "x/3"]


def test_without_twins_the_hold_out_follows_the_names(written):
    paths = written("a", range(50))
    assert SPLITTER.hold_out(paths, 0.2) == hold_out(paths, 0.2, lambda path: path.name)


def test_identical_files_stay_on_one_side(written):
    train, val = SPLITTER.hold_out(written("a", [number % 60 for number in range(180)]), 0.2)
    assert (len(train), len(val)) == (144, 36)
    assert not {path.read_text() for path in train} & {path.read_text() for path in val}


def test_overlap_is_refused_in_own_data_and_reported_in_a_benchmark(written, caplog):
    splits = {"train": written("a", [1, 2, 3]), "test": written("b", [4, 2])}
    with pytest.raises(
        UserError, match=r"1 of 2 test samples have the same content .* b1 and a1 in train"
    ):
        SPLITTER.require_apart(splits, "mine")
    assert (
        OFFICIAL.for_evaluation(splits, None, 0.2, trained_on(splits["train"]), "x").items
        == splits["test"]
    )
    assert "the official split is kept, although 1 of 2 test samples" in caplog.text


def test_a_benchmark_leaves_out_what_another_protocol_trained_on(written):
    splits = {"train": written("a", [1, 2]), "test": written("b", [3, 4])}
    assert (
        OFFICIAL.for_evaluation(splits, None, 0.2, trained_on(splits["test"][:1]), "x").items
        == splits["test"][1:]
    )
    with pytest.raises(UserError, match=r"trained on all 2 test sample"):
        OFFICIAL.for_evaluation(splits, None, 0.2, trained_on(splits["test"]), "x")


@pytest.mark.parametrize(
    ("asked", "name", "part"), [(None, "val", 1), ("val", "val", 1), ("train", "train", 0)]
)
def test_unsplit_data_is_divided_by_what_the_model_has_seen(asked, name, part, written):
    paths = written("a", range(20))
    sides = SPLITTER.hold_out(paths, 3)
    assert SPLITTER.for_evaluation({"train": paths}, asked, 0.5, trained_on(sides[0]), "x") == (
        name,
        sides[part],
        sides[0],
    )


def test_a_model_that_lists_no_samples_goes_by_its_datas_name(written):
    paths, model = written("a", range(20)), Provenance(data="mine", val_size=3)
    assert (
        SPLITTER.for_evaluation({"train": paths}, None, 0.5, model, "x/mine").items
        == SPLITTER.hold_out(paths, 3)[1]
    )
    assert SPLITTER.for_evaluation({"train": paths}, None, 0.5, model, "x/new") == (
        "all",
        paths,
        [],
    )
