import re

from PIL import Image

from common.reporting.report import write_report
from common.results import Evaluation, Picture, save_picture


def test_the_report_stands_alone_and_keeps_text_as_text(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(
        '{"step": 1, "split": "train", "loss": 2.0}\n{"step": 2, "spl'
    )
    text = '<script>"é"</script>'
    result = Evaluation(3, {"mae": 1.25}, "mae", False, {"mae": 7.5}, "mean")
    page = write_report(
        tmp_path,
        "T",
        {"data": text},
        result,
        [Picture("Worst", text, text, Image.new("RGB", (4, 4)))],
    )
    html = page.read_text(encoding="utf-8")
    assert "<script>" not in html and html.count("&lt;script&gt;&#34;é") == 4
    assert "<td>1.25</td><td>7.5</td>" in html and "train loss" in html
    assert re.findall(r'(?:src|href)="(.{5})', html) == ["data:"]


def test_predicted_is_plotted_against_true(tmp_path):
    scatter = [("<a>", 10.0, 5.0), ("b", 20.0, 20.0), ("c", 1.0, float("nan"))]
    result = Evaluation(3, {"mae": 1.0}, "mae", False, {"mae": 2.0}, "mean", scatter=scatter)
    html = write_report(tmp_path, "T", {}, result, []).read_text(encoding="utf-8")
    assert re.findall(r'<circle cx="(.*?)" cy="(.*?)".*?<title>(.*?)<', html) == [
        ("150.0", "225.0", "&lt;a&gt;: true 10, predicted 5"),
        ("300.0", "0.0", "b: true 20, predicted 20"),
    ]


def test_a_name_cannot_place_a_picture_elsewhere(tmp_path):
    assert (
        save_picture(tmp_path, 7, "../../a b.jpg", Image.new("RGB", (1, 1)))
        == "pictures/00007_a_b.jpg"
    )
