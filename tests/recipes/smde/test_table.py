import datasets
import pytest
from PIL import Image

from common.errors import UserError
from recipes.smde import data
from recipes.smde.readers import Reading, read_inputs, read_splits


def read(source, **how):
    return read_splits(str(source), Reading(**how), source.parent / "scratch", False)


@pytest.fixture
def recordings(tmp_path):
    for side in ("left", "right"):
        (tmp_path / side).mkdir()
        for number in range(5):
            Image.new("RGB", (96, 64), (number, 0, 0)).save(tmp_path / side / f"00{number}.png")
    (tmp_path / "camera.yaml").write_text("fx: 96\nbaseline: 0.5\n")
    (tmp_path / "wide.yaml").write_text("fx: 48\n")
    return tmp_path


def test_a_table_gives_the_frames_that_its_folder_does(recordings):
    rows = "".join(f"left\\00{n}.png;right\\00{n}.png\r\n" for n in range(5))
    (recordings / "t.csv").write_text(
        f"Drive 1\r\n Left ;Right\r\n{rows}", encoding="utf-16", newline=""
    )
    table, folder = (
        read(source, frame_stride=2)["train"] for source in (recordings / "t.csv", recordings)
    )
    facts = [
        [(f.image, f.other, f.previous, f.next, f.camera) for f in frames]
        for frames in (table, folder)
    ]
    assert facts[0] == facts[1] and table[2].previous.name == "000.png"
    assert len(read_inputs(str(recordings / "t.csv"), None, None, recordings / "scratch")) == 5


def test_rows_name_their_neighbours_cameras_and_faults(recordings):
    rows = (
        "left/001.png,left/000.png,left/004.png,wide.yaml,\n"
        "left/002.png,left/000.png,gone.png,,\n"
        "left/003.png,,,,val"
    )
    (recordings / "t.csv").write_text(f"image,previous,next,camera,split\n{rows}")
    splits = read(recordings / "t.csv")
    assert [(frame.next.name, frame.camera.fx) for frame in splits["train"]] == [
        ("004.png", 0.5),
        ("gone.png", 1),
    ]
    with pytest.raises(UserError, match=r"t.csv, line 3: the next frame is missing"):
        data.checked(splits["train"], ("previous", "next"), False)


def test_pictures_inside_a_table(recordings):
    views = {
        name: [Image.new("RGB", (96, 64), (n, 0, 9 * len(name))) for n in range(3)]
        for name in ("image", "right")
    }
    datasets.Dataset.from_dict(views).to_parquet(recordings / "t.parquet")
    frames = data.checked(read(recordings / "t.parquet")["train"], ("other",), False)
    assert [frame.open(frame.other).getpixel((0, 0)) for frame in frames] == [
        (n, 0, 45) for n in range(3)
    ]
