"""Real MLflow on a local store, and W&B offline."""

import json
import os
import sys

import pytest

from tests.support.launching import complete

pytestmark = pytest.mark.slow

# Stopped, resumed, extended and tested; then a second run that fails.
STORY = """
import contextlib, sys
from common.errors import UserError
from recipes.object_counting import main
from tests.support import toy

home, tracker = sys.argv[1:]
flags = ["--log_with", tracker, "tensorboard", "--output_dir"]
with contextlib.suppress(SystemExit):
    toy.main(["--data", "toy", "--fault", "SIGTERM", "--fault_step", 2, *flags, f"{home}/stopped"])
with contextlib.suppress(UserError):
    toy.main(["--data", "toy", "--fault", "nan", "--fault_step", 2, *flags, f"{home}/failed"])
main(["--config", "smoke", "--epochs", 1, *flags, f"{home}/whole"])
main(["--config", "smoke", "--epochs", 2, "--test", *flags, f"{home}/whole"])
"""


def tell(tmp_path, tracker, **environment):
    (tmp_path / "story.py").write_text(STORY)
    complete(sys.executable, tmp_path / "story.py", tmp_path, tracker, env=environment)
    return json.loads((tmp_path / "whole" / "test_scores" / "test" / "results.json").read_text())


def test_mlflow_gets_one_named_run_with_pictures_test_scores_and_a_true_status(tmp_path):
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    import mlflow

    store = f"sqlite:///{tmp_path}/store.db"
    client = mlflow.MlflowClient(store)
    experiment = client.create_experiment("my paper", str(tmp_path / "artifacts"))
    tested = tell(tmp_path, "mlflow", MLFLOW_TRACKING_URI=store, MLFLOW_EXPERIMENT_NAME="my paper")

    whole, *_ = runs = client.search_runs([experiment])
    assert [(run.info.run_name, run.info.status) for run in runs] == [
        ("whole", "FINISHED"),
        ("failed", "FAILED"),
        ("stopped", "KILLED"),
    ]
    losses = client.get_metric_history(whole.info.run_id, "train/loss")
    assert [metric.step for metric in losses] == [1, 2, 3, 4, 5, 6]
    assert whole.data.metrics["test/mae"] == tested["metrics"]["mae"]
    assert (whole.data.params["epochs"], whole.data.tags["epochs"]) == ("1", "2")
    assert len(client.list_artifacts(whole.info.run_id, "validation")) == 2


def test_wandb_gets_the_same_and_honours_its_variables(tmp_path):
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DIR": str(tmp_path),
    }
    tell(tmp_path, "wandb", **offline, WANDB_PROJECT="my_paper")

    # Offline, each launch writes a folder, and `wandb sync` joins those of one id.
    name = json.loads((tmp_path / "whole" / "trackers.json").read_text())["wandb"]
    launches = sorted(tmp_path.glob(f"wandb/offline-run-*-{name}"))
    records = [next(launch.glob("*.wandb")).read_bytes() for launch in launches]
    assert all(b"my_paper" in record and b"whole" in record for record in records)
    assert len(records) >= 2 and b"test/mae" in records[-1]
    assert list(launches[0].glob("files/media/images/validation*"))
    assert list((tmp_path / "whole" / "tensorboard").glob("events.*"))
