import datasets
import pytest
from PIL import Image

from common.errors import UserError
from common.images import open_image
from common.tables import mapping_columns, read_table, to_number


def summary(path):
    return [(row.name, row.split, to_number(row.values["x"], "")) for row in read_table(str(path))]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("clean.csv", "image,split,x\nimg/é.png,val,1.5\n007,train,2\n", "utf-8"),
        (
            "excel.csv",
            "My cells, March\r\n\r\n Image ;Split;X;\r\n"
            "img\\é.png;Validation;1,5;\r\n;;\r\n007;train;2;",
            "cp1252",
        ),
        ("unicode.tsv", "image\tsplit\tx\nimg/é.png\tval\t1.5\n007\ttrain\t2\n", "utf-16"),
        (
            "rows.jsonl",
            '{"image":"img/é.png","split":"val","x":1.5}\n\n{"image":"007","split":"train","x":2}',
            "utf-8-sig",
        ),
        (
            "list.json",
            '[{"image":"img/é.png","split":"val","x":1.5},{"image":"007","split":"train","x":2}]',
            "utf-8",
        ),
    ],
)
def test_tables_as_people_save_them(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert summary(tmp_path / name) == [("img/é.png", "val", 1.5), ("007", "train", 2)]
    assert next(read_table(str(tmp_path / name))).image == tmp_path / "img" / "é.png"


def test_parquet_saved_folders_and_hub_ids_hold_pictures(tmp_path, monkeypatch):
    table = datasets.Dataset.from_dict({"image": [Image.new("RGB", (3, 2), "red")], "x": [4]})
    table.to_parquet(tmp_path / "table.parquet")
    datasets.DatasetDict(validation=table).save_to_disk(tmp_path / "saved")
    monkeypatch.setattr(
        datasets, "load_dataset", {"someone/cells": datasets.DatasetDict(test=table)}.get
    )
    for source, split in [
        (tmp_path / "table.parquet", None),
        (tmp_path / "saved", "val"),
        ("someone/cells", "test"),
    ]:
        (row,) = read_table(str(source))
        assert (row.split, row.values, open_image(row.image).getpixel((0, 0))) == (
            split,
            {"x": 4},
            (255, 0, 0),
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,x\na,1", "no header row with an `image` column"),
        ("image,x\na,1\nb,1,5", "line 3: more cells"),
        ("image,x\n\n,1", "line 3: `image` must name a file"),
        ("image,x,X\na,1,2", "`x` appears twice"),
        ("image,split,x\na,holdout,1", "line 2: split `holdout`"),
        ("image;x\na;1,234", "ambiguous"),
    ],
)
def test_mistakes_are_named(text, message, tmp_path):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        summary(tmp_path / "table.csv")


def test_columns_can_be_mapped(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("File Name,image,Says\na.png,ignored,NA\n")
    with mapping_columns(["image=file name", "phrase=SAYS"]):
        (row,) = read_table(str(path))
    assert (row.name, row.values) == ("a.png", {"unused_image": "ignored", "phrase": "NA"})
    for pairs, message in [
        (["image"], "expected NAME=YOUR_COLUMN"),
        (["phrase=text"], "`text`, which is not among"),
    ]:
        with pytest.raises(UserError, match=message), mapping_columns(pairs):
            list(read_table(str(path)))
    path.write_text("file,label\na.png,x\n")
    with pytest.raises(UserError, match="give --columns image=YOUR_COLUMN"):
        list(read_table(str(path)))


def test_decimal_commas_settle_or_expose_what_looks_like_thousands(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("image;x;y\na;1,5;1,250\n")
    assert to_number(next(read_table(str(path))).values["y"], "") == 1.25
    path.write_text("image;x;y\na;1,5;2\nb;3;1.250\n")
    with pytest.raises(UserError, match=r"line 3: `1.250` is ambiguous beside decimal commas"):
        list(read_table(str(path)))


def test_accents_are_found_however_they_are_stored(tmp_path):
    (tmp_path / "cafe\u0301.png").touch()
    (tmp_path / "t.csv").write_text("image,label\ncaf\xe9.png,the\xa0the\u0301\n", encoding="utf-8")
    (row,) = read_table(str(tmp_path / "t.csv"))
    assert row.image.is_file() and row.values == {"label": "the th\xe9"}


def test_json_cells_of_mixed_types_are_judged_with_their_row(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"image": "a", "x": 1}\n{"image": "b", "x": "n/a"}\n')
    first, second = read_table(str(tmp_path / "t.jsonl"))
    assert to_number(first.values["x"], first.where) == 1
    with pytest.raises(UserError, match="line 2: expected a number"):
        to_number(second.values["x"], second.where)


def test_a_folder_is_the_table_of_its_pictures(tmp_path):
    for name in (
        "Train/cat/test_1.JPG",
        "Train/cat/._x.jpg",
        "Train/cat/.DS_Store",
        "valid/dog é/more/b.png",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found = [(row.name, row.split, row.values["label"]) for row in read_table(str(tmp_path))]
    assert found == [
        ("Train/cat/test_1.JPG", "train", "cat"),
        ("valid/dog é/more/b.png", "val", "dog é"),
    ]
    (tmp_path / "c.png").touch()
    with pytest.raises(UserError, match=r"c\.png is beside the training split"):
        list(read_table(str(tmp_path)))


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(3_000_000_000)
    with pytest.raises(UserError, match=r"t.csv: its 3,000 MB are past the limit of 2,000 MB"):
        list(read_table(str(tmp_path / "t.csv")))


def test_a_recipe_may_name_other_image_columns_and_splits(tmp_path):
    table = tmp_path / "table.csv"
    table.write_text("A title\nFile Name;Image Path;split\nx.png;a.png;TESTA\ny.png;b.png;dev")
    rows = list(read_table(str(table), ("image_path", "file_name"), ("testA",)))
    assert [(row.name, row.split, row.values) for row in rows] == [
        ("a.png", "testA", {"file_name": "x.png"}),
        ("b.png", "val", {"file_name": "y.png"}),
    ]
    with pytest.raises(UserError, match="line 3: split `TESTA` is not train, val, testB or test"):
        list(read_table(str(table), ("image_path",), ("testB",)))
    table.write_text("image_path,image\nx.png,a.png")
    assert next(read_table(str(table), ("image_path",))).name == "a.png"


def test_a_saved_datasets_own_splits_must_be_known(tmp_path):
    datasets.DatasetDict(testA=datasets.Dataset.from_dict({"image": ["a.png"]})).save_to_disk(
        tmp_path
    )
    assert next(read_table(str(tmp_path), more_splits=("testA",))).split == "testA"
    with pytest.raises(UserError, match="split `testA` is not train, val or test"):
        next(read_table(str(tmp_path)))


def test_an_open_quotation_mark_does_not_swallow_rows(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text('image,label\na.png,"two\nlines"\nb.png,"padded" \n')
    assert [row.values["label"] for row in read_table(str(path))] == ["two\nlines", "padded"]
    path.write_text('image,label\na.png,one\nb.png,"open\nc.png,three\n')
    with pytest.raises(UserError, match="line 3: a quotation mark opens a cell"):
        list(read_table(str(path)))
