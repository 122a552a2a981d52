"""From each frame's scores to the scores of a split."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from common.results import Evaluation

from . import metrics
from .criteria import Criteria

Scores = dict[str, float]
Row = dict[str, Any]  # a frame's `index`, and its `scores` by output and for "baseline"


def summarise(criteria: Criteria, rows: list[Row], output: str) -> Evaluation:
    """Return the means of all rows.

    Those of `output` have plain names. If there are several outputs, each also has its own.
    """
    means = {}
    for name in rows[0]["scores"]:
        means[name] = _means([row["scores"][name] for row in rows], criteria.scaled)

    named = dict(means[output])
    main_by_output = {}
    for other in criteria.outputs:
        if len(criteria.outputs) > 1 and other in means:
            named |= {f"{other}_{name}": value for name, value in means[other].items()}
            main_by_output[other] = f"{other}_{criteria.main}"

    # The baseline is the better of a constant and depth by image row.
    simple, baseline_name = means["baseline"], criteria.baseline_name
    if "by row" in means:
        gain = simple[criteria.main] - means["by row"][criteria.main]
        if (-gain if criteria.main in metrics.HIGHER_IS_BETTER else gain) > 1e-6:
            simple = means["by row"]
            baseline_name = re.sub("median depth|a constant", "depth by row", baseline_name)
    baseline = {name: value for name, value in simple.items() if not name.startswith("scale")}

    predictions = [
        {"image": criteria.frames[row["index"]].name, **row["scores"][output]} for row in rows
    ]
    return Evaluation(
        samples=len(rows),
        metrics=named,
        main=criteria.main,
        higher_is_better=criteria.main in metrics.HIGHER_IS_BETTER,
        baseline=baseline,
        baseline_name=baseline_name,
        split=criteria.split,
        outputs=main_by_output,
        predictions=predictions,
        protocol=criteria.describe(output),
    )


def _means(rows: list[Scores], scaled: bool) -> Scores:
    names = [name for name in rows[0] if name != "scale"]
    means = {name: float(np.mean([row[name] for row in rows])) for name in names}
    if scaled and "scale" in rows[0]:
        ratios = np.array([row["scale"] for row in rows])
        means["scale"] = float(np.median(ratios))
        means["scale_spread"] = float(np.std(ratios / np.median(ratios)))
    return metrics.with_combined(means)
