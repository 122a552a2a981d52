import csv
import statistics

import pytest

from common.errors import UserError
from recipes.commands.compare_outputs import compare
from tests.support import jobs


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")

    def train(name, best, *flags):
        scores = ("--scores", 9, 9, best, 9, 9, 8)  # the last model is not the best
        return jobs.run(
            "tests.support.toy", "--data", "toy", "--epochs", 2, *scores, *flags, output=root / name
        )

    found = [train(f"s{seed}", best, "--seed", seed) for seed, best in enumerate([1, 2, 4])]
    found.append(train("=a_b&c", 7, "--lr", 0.5))
    for run in found:  # the toy takes its scores as an option
        config = run / "config.yaml"
        config.write_text(config.read_text().replace("scores:", "split:"))
    return found


def test_seeds_are_joined_and_an_ablation_stands_apart(runs, tmp_path, capsys):
    outputs = [tmp_path / f"t.{kind}" for kind in ("csv", "md", "tex", "html")]
    compare(runs, [], outputs)
    assert capsys.readouterr().out.splitlines() == [
        "runs        lr    seeds  val error",
        "s0, s1, s2  0.01  0 1 2  2.333 ± 1.5",
        "=a_b&c      0.5   0      7",
    ]

    table, markdown, latex, page = (path.read_text(encoding="utf-8-sig") for path in outputs)
    joined, ablation = csv.DictReader(table.splitlines())
    assert float(joined["val error sd"]) == pytest.approx(statistics.stdev([1, 2, 4]))
    assert (ablation["runs"], ablation["val error sd"]) == ("'=a_b&c", "")
    assert "| s0, s1, s2 | 0.01 | 0 1 2 | 2.333 ± 1.5 |" in markdown
    assert r"2.333 $\pm$ 1.5 \\" in latex and r"=a\_b\&c &" in latex
    assert page.count("<polyline") == 4 * 3 and "=a_b&amp;c" in page


def test_an_unfinished_run_is_never_averaged_in(runs, tmp_path, capsys):
    with pytest.raises(SystemExit):
        stop = ("--fault", "SIGTERM", "--fault_step", 4, "--seed", 3, "--epochs", 2)
        jobs.run("tests.support.toy", "--data", "toy", *stop, output=tmp_path)
    capsys.readouterr()
    compare([*runs[:3], tmp_path], [], [])
    _, joined, stopped = capsys.readouterr().out.splitlines()
    assert "2.333 ± 1.5" in joined and "unfinished at step 3" in stopped


def test_bad_input_is_named(runs, tmp_path):
    with pytest.raises(UserError, match="neither a run nor an evaluation"):
        compare([tmp_path], [], [])
    with pytest.raises(UserError, match="no run has the metric mae; they have error, late"):
        compare(runs, ["mae"], [])
    with pytest.raises(UserError, match="exists already"):
        compare(runs, [], [runs[0] / "report.html"])
