"""Cross-validation: which clips a fold holds out, and the scores over all folds.

python -m recipes.actionmae.folds runs/fold_*
"""

from __future__ import annotations

import dataclasses
import statistics
import sys
from pathlib import Path

from common import files
from common.errors import UserError, script
from common.samples import digest

from .clip import Collection


def with_fold(found: Collection, fold: int, folds: int | None) -> Collection:
    """Return all the clips with one fold, counted from 1, as the test split and the rest training.

    A subject's clips, or else a recording's, are in one fold. Without `folds`, each subject is one.
    """
    unknown = [clip for clip in found.clips if not clip.subject]
    if folds is None and unknown:
        raise UserError(
            f"{unknown[0].where}: --fold leaves one subject out, but this clip has no subject. "
            "Give a table with a `subject` column, or --folds 5"
        )

    # Dealing lone clips out class by class gives every fold every class.
    lone = {clip.name: clip.label or "" for clip in found.clips if clip.group == clip.name}
    groups = sorted({clip.group for clip in found.clips}, key=lambda g: (files.natural(g), g))
    if lone:
        groups.sort(key=lambda group: (lone.get(group, ""), digest([group])))

    count = folds or len(groups)
    unit = "clips or recordings" if unknown else "subjects"
    if not 2 <= count <= len(groups):
        raise UserError(f"{len(groups)} {unit} cannot be divided into {max(2, count)} folds")
    if fold > count:
        raise UserError(f"--fold {fold}: there are only {count} folds, counted from 1")

    held = groups[fold - 1 :: count]
    tested = set(held)
    clips = [
        dataclasses.replace(clip, split="test" if clip.group in tested else "train")
        for clip in found.clips
    ]
    protocol = f"fold {fold} of {count}, by {unit}"
    if not unknown:
        protocol += f": {', '.join(held)} held out"
    return dataclasses.replace(found, clips=clips, protocol=protocol, is_official=False)


def summary(folders: list[Path]) -> str:
    """Return the mean and the deviation of the runs' top-1 scores, and of their baselines'."""
    results = [files.read_json(folder / "results.json") for folder in folders]
    protocols = [str(result.get("protocol", "")) for result in results]
    for folder, result, protocol in zip(folders, results, protocols, strict=True):
        if not protocol.startswith("fold ") or result.get("split") != "test":
            raise UserError(f"{folder}: holds no score of a fold's test clips")
    if len(set(protocols)) < len(protocols) or len(results) < 2:
        raise UserError("give the output folders of two or more different folds")

    lines = [*protocols, f"{'':20}{'model':18}baseline"]
    for name in results[0]["metrics"]:
        if name.startswith("top1") and all(name in result["metrics"] for result in results):
            line = f"{name:20}"
            for side in ("metrics", "baseline"):
                scores = [result[side][name] for result in results]
                line += f"{statistics.mean(scores):.3f} +- {statistics.stdev(scores):.3f}    "
            lines.append(line.rstrip())
    return "\n".join(lines)


@script
def main() -> None:
    print(summary([Path(word) for word in sys.argv[1:]]))


if __name__ == "__main__":
    main()
