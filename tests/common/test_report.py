import json
import re
import shutil

import pytest
from PIL import Image

from common.reporting.charts import Axis
from common.reporting.report import Page, write_report
from common.results import Evaluation, Picture, save_picture
from tests.support import jobs


def report(folder, result, pictures=(), samples=(), **options):
    write_report(folder, Page("T", {"run": "r"}, options), result, pictures, samples)
    return (folder / "report.html").read_text(encoding="utf-8")


def test_the_report_stands_alone_and_keeps_text_as_text(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(
        '{"step": 1, "split": "train", "loss": 2.0}\n{"step": 2, "spl'
    )
    text = '<script>"é"</script>'
    result = Evaluation(3, {"mae": 1.25}, "mae", False, {"mae": 7.5}, "mean")
    html = report(
        tmp_path, result, [Picture("Worst", text, text, Image.new("RGB", (4, 4)))], data=text
    )
    assert "<script>" not in html and html.count("&lt;script&gt;&#34;é") == 4
    assert "<td>1.25</td><td>7.5</td>" in html and "train loss" in html
    assert re.findall(r'(?:src|href)="(.{5})', html) == ["data:"]


def test_predicted_is_plotted_against_true(tmp_path):
    scatter = [("<a>", 10.0, 5.0), ("b", 20.0, 20.0), ("c", 1.0, float("nan"))]
    result = Evaluation(3, {"mae": 1.0}, "mae", False, {"mae": 2.0}, "mean", scatter=scatter)
    assert re.findall(
        r'<circle cx="(.*?)" cy="(.*?)".*?<title>(.*?)<', report(tmp_path, result)
    ) == [
        ("150.0", "-75.0", "&lt;a&gt;: true 10, predicted 5"),
        ("300.0", "-300.0", "b: true 20, predicted 20"),
    ]


@pytest.mark.parametrize(
    ("values", "ticks"),
    [
        ([0.13, 0.92], [0, 0.2, 0.4, 0.6, 0.8, 1]),
        ([-3, 11], [-5, 0, 5, 10, 15]),
        ([3e-4, 3e-4], [3e-4, 4e-4]),
        ([0, 0], [0, 0.2]),
    ],
)
def test_an_axis_has_round_ticks_around_its_values(values, ticks):
    assert Axis.over(values, 100).ticks == pytest.approx(ticks)


def test_the_report_names_its_run_and_says_if_it_is_unfinished(tmp_path):
    flags = ("--data", "toy", "--max_steps", 6)
    with pytest.raises(SystemExit):
        stop = ("--fault", "SIGTERM", "--fault_step", 4)
        jobs.run("tests.support.toy", *flags, *stop, output=tmp_path / "first")
    page = tmp_path / "first" / "report.html"
    assert "unfinished: it is at step 3 of 6" in page.read_text()

    jobs.run("tests.support.toy", *flags, output=tmp_path / "first")
    assert "is unfinished" not in page.read_text()
    assert re.search(
        "Run: first. Data: toy. Weights: the model at step 6. Date: 20", page.read_text()
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_sorts_100000_samples_and_shows_a_hovered_point(tmp_path):
    from playwright.sync_api import sync_playwright

    rows = [{"step": step, "split": "train", "loss": 1 / step} for step in range(1, 11)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    hostile = "</script><img src=x onerror=alert(1)>"
    samples = [{"image": f"{n}.png", "error": n * 7919 % 100_000} for n in range(1, 100_000)]
    report(tmp_path, None, samples=[{"image": hostile, "error": 0.5}, *samples])

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        seen = []
        for event in ("request", "pageerror", "dialog"):
            page.on(event, seen.append)
        page.goto((tmp_path / "report.html").as_uri())

        cells = page.locator("#samples tbody tr:first-child td")
        assert cells.first.inner_text().endswith("<img src=x onerror=alert(1)>")
        for _ in range(2):
            page.get_by_role("button", name="error").click()
        assert cells.last.inner_text() == "99999"
        assert page.locator("#samples tbody tr").count() == 25
        page.fill("#filter", "12345.p")
        assert page.inner_text("#position") == "1 to 1 of 1"

        point = page.locator(".point").nth(3)
        assert not point.locator("text").is_visible()
        point.locator("circle").hover()
        assert point.locator("text").is_visible() and "step 4: 0.25" in point.text_content()
        assert len(seen) == 1  # the page itself


def test_a_name_cannot_place_a_picture_elsewhere(tmp_path):
    assert (
        save_picture(tmp_path, 7, "../../a b.jpg", Image.new("RGB", (1, 1)))
        == "pictures/00007_a_b.jpg"
    )
