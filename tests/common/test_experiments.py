"""What a paper needs of a run: test scores, intervals, branches and a record of its making."""

import csv
import json

import pytest
import torch
from safetensors.torch import load_file

from common.engine.branching import Branch
from common.engine.environment import without_paths
from common.errors import UserError
from common.spreadsheets import write_csv
from recipes import object_counting
from tests.support import jobs, toy
from tests.support.outputs import read, rows, weights
from tests.support.own_data import classes


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


def train(folder, *flags):
    return toy.main(["--data", "toy", *flags, "--output_dir", folder])


def test_main_returns_its_results_and_raises_its_errors(tmp_path):
    results = train(tmp_path, "--epochs", 2, "--scores", 9, 9, 1, 9, 9, 5)
    assert (results["output_dir"], results["metrics"]["error"]) == (tmp_path, 5)
    assert (results["split"], results["weights"]) == ("val", "the model at step 6")
    assert (results["best"]["step"], results["best"]["metrics"]["error"]) == (3, 1)
    assert read(tmp_path, "best/scores.json") == results["best"]

    with pytest.raises(UserError, match="--seed was 0"):
        train(tmp_path, "--seed", 1)


def test_training_ends_by_testing_the_best_model(tmp_path):
    flags = ["--config", "smoke", "--max_steps", 1, "--log_with", "none"]
    tested = object_counting.main([*flags, "--test", "--output_dir", tmp_path / "run"])
    best = tmp_path / "run" / "best"
    flags += ["--mode", "eval", "--weights", best, "--output_dir", tmp_path / "eval"]
    alone = object_counting.main(flags)

    scores = read(tmp_path / "run", "test_scores/test/results.json")
    assert scores["metrics"] == tested["tests"]["test"]["metrics"] == alone["metrics"]
    assert (scores["split"], scores["weights"], scores["weights_step"]) == ("test", str(best), 1)
    assert read(tmp_path / "run", "results.json")["split"] == "val"

    with (tmp_path / "eval" / "predictions.csv").open(encoding="utf-8-sig") as file:
        counts = [float(row["count"]) for row in csv.DictReader(file)]
    assert counts == [row["count"] for row in read(tmp_path / "eval", "predictions.jsonl")]


def test_a_missing_test_split_is_named_before_training(tmp_path):
    flags = ("--config", "smoke", "--data", classes(tmp_path / "pets", 8), "--val_size", 2)
    with pytest.raises(UserError, match="has no test split"):
        jobs.run(
            "recipes.image_classification",
            *flags,
            "--batch_size",
            2,
            "--test",
            output=tmp_path / "run",
        )
    assert not rows(tmp_path / "run")


def test_intervals_in_epochs_and_milestones(tmp_path):
    (tmp_path / "c.yaml").write_text("eval_every_epochs: 2\nsave_every_epochs: 5\n")
    flags = ("--config", tmp_path / "c.yaml", "--epochs", 7, "--keep_checkpoints", 2)
    train(tmp_path / "a", *flags, "--keep_every_epochs", 3, "--scores", *range(21, 0, -1))
    assert [row["step"] for row in rows(tmp_path / "a", "eval")] == [6, 12, 18, 21]
    kept = {path.name for path in (tmp_path / "a" / "checkpoints").iterdir()}
    assert kept == {"step_9", "step_18", "step_21"}

    train(tmp_path / "b", *flags, "--eval_every", 10)
    assert [row["step"] for row in rows(tmp_path / "b", "eval")] == [10, 20, 21]


@pytest.mark.parametrize("flags", [(), ("--scheduler", "cosine"), ("--second_optimizer", 2)])
def test_a_branch_without_changes_ends_as_its_trunk(flags, tmp_path):
    flags = ("--epochs", 3, "--dropout", 0.2, *flags)
    train(tmp_path / "trunk", *flags)
    start = ("--weights", tmp_path / "trunk" / "checkpoints" / "step_3", "--with_optimizer")
    train(tmp_path / "same", *flags, *start)
    torch.testing.assert_close(
        weights(tmp_path / "same"), weights(tmp_path / "trunk"), rtol=0, atol=0
    )

    train(tmp_path / "slower", *flags, *start, "--lr", 0.001)
    first, trunks = rows(tmp_path / "slower")[0], rows(tmp_path / "trunk", "train")[3]
    assert (first["step"], first["lr"]) == (4, pytest.approx(trunks["lr"] / 10))

    with pytest.raises(UserError, match=r"no optimizer\.bin"):
        train(tmp_path / "no", *flags, "--weights", tmp_path / "trunk" / "best", "--with_optimizer")


def test_the_authors_moments_follow_tensors_that_were_reordered_split_or_joined(tmp_path):
    shapes = {
        "unused": (4, 4),
        "a": (4, 4),
        "stacked": (12, 4),
        "b": (4, 4),
        "c": (2, 4),
        "d": (3, 4),
    }
    theirs = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}
    adam = torch.optim.Adam(theirs.values())
    for _ in range(2):
        sum(t.square().sum() for name, t in theirs.items() if name != "unused").backward()
        adam.step()
    stored = {name: tensor.detach() for name, tensor in theirs.items()}
    torch.save({"model": stored, "optimizer": adam.state_dict(), "epoch": 0}, tmp_path / "a.pt")

    def as_ours(t):
        thirds = dict(zip("qkv", t["stacked"].chunk(3), strict=True))
        return {"b": t["b"], "joined": torch.cat([t["c"], t["d"]]), **thirds, "a": t["a"].view(16)}

    model = torch.nn.ParameterDict({name: t.clone() for name, t in as_ours(stored).items()})
    branch = Branch(str(tmp_path / "a.pt"), model, [torch.optim.Adam(model.parameters())])
    moments = {name: adam.state[t].get("exp_avg") for name, t in theirs.items()}
    found = {name: entry["exp_avg"] for name, entry in branch._states[0].items()}
    assert branch.step == 2
    torch.testing.assert_close(found, as_ours(moments), rtol=0, atol=0)


def test_a_run_and_its_exports_record_how_they_came_about(tmp_path):
    train(tmp_path / "parent")
    for epochs in (1, 2):
        train(
            tmp_path / "run",
            "--weights",
            tmp_path / "parent" / "best",
            "--seed",
            4,
            "--epochs",
            epochs,
        )

    launches = read(tmp_path / "run", "environment.jsonl")
    assert [launch["command"][-3] for launch in launches] == ["1", "2"]
    assert launches[0]["libraries"]["torch"] == torch.__version__.partition("+")[0]
    assert launches[0]["hardware"]["backend"] == "single process"

    exported = read(tmp_path / "run", "best/environment.json")
    assert (exported["seed"], exported["parent"]) == (4, "parent/best")
    assert exported["options"]["lr"] == 0.01 and tmp_path.name not in json.dumps(exported)
    assert load_file(tmp_path / "run" / "best" / "model.safetensors")

    ended = read(tmp_path / "run", "run.json")["finished"]
    assert ended["samples_per_second"] == pytest.approx(6 * 8 / ended["seconds"])


def test_paths_and_passwords_stay_out_of_an_export():
    words = ["--data=/home/me/cells", "https://me:pw@host/w.pth?key=1", "a/b/c", "timm/resnet18"]
    assert without_paths(words) == ["--data=cells", "w.pth", "c", "timm/resnet18"]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (("--batch_size", 6), "Add --gradient_accumulation_steps 2 "),
        (("--batch_size", 6, "--gradient_accumulation_steps", 2), "accumulation_steps 6 "),
        (("--gradient_accumulation_steps", 8), "Add --activation_checkpointing "),
        (("--fault_in_evaluation",), "Add --eval_batch_size 4 "),
    ],
)
def test_running_out_of_memory_names_the_flag_to_add(flags, advice, tmp_path):
    with pytest.raises(UserError, match=f"out of memory.*{advice}"):
        train(tmp_path, "--fault", "memory", "--fault_step", 3, *flags)


def test_a_spreadsheet_gets_cells_and_never_a_formula(tmp_path):
    found = [
        {"image": "=cmd|' /C calc'!A0", "error": -2.5, "box": [1, 2, 3, 4], "points": [[0, 0]]},
        {"image": 'é, "b"\nc', "error": float("nan"), "from": ["rgb", "ir"], "score": {"a": "@x"}},
    ]
    write_csv(tmp_path / "a.csv", lambda: found)
    assert (tmp_path / "a.csv").read_bytes().decode() == (
        "\ufeffimage,error,box_x1,box_y1,box_x2,box_y2,from,score_a\r\n"
        "'=cmd|' /C calc'!A0,-2.5,1,2,3,4,,\r\n"
        '"é, ""b""\nc",,,,,,rgb; ir,\'@x\r\n'
    )
