"""The table of `python -m recipes compare`, for the console, CSV, Markdown, LaTeX or a page."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import files
from common.errors import UserError, printable
from common.monitor import read_metrics
from common.pretrained import as_text
from common.reporting.charts import curve_of, curves, render
from common.spreadsheets import write_csv

from .compare import Group, Scored, grouped, read_run, score_names

Table = list[list[str]]  # the header first
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    **{mark: f"${mark}$" for mark in "<>|"},
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
}


def compare(folders: Sequence[Path], metrics: Sequence[str], outputs: Sequence[Path]) -> None:
    for path in outputs:
        if path.suffix.lower() not in (".csv", ".md", ".tex", ".html"):
            raise UserError(f"--out {path}: the name must end in .csv, .md, .tex or .html")
        if path.exists():
            raise UserError(f"--out {path} exists already; remove it, or give another name")

    runs = [read_run(folder) for folder in folders]
    groups, scores = grouped(runs), score_names(runs, metrics)
    table = _table(groups, scores)
    print(_aligned(table))

    for path in outputs:
        match path.suffix.lower():
            case ".csv":
                write_csv(path, lambda: (_numbers(group, scores) for group in groups))
            case ".md":
                files.write_text(path, _markdown(table))
            case ".tex":
                files.write_text(path, _latex(table))
            case ".html":
                files.write_text(path, _page(table, runs))


def _table(groups: Sequence[Group], scores: Sequence[str]) -> Table:
    def cell(mean: float | None, deviation: float | None) -> str:
        if mean is None:
            return ""
        return f"{mean:.4g}" if deviation is None else f"{mean:.4g} ± {deviation:.2g}"

    table = [["runs", *groups[0].options, "seeds", *scores]]
    for group in groups:
        values = [cell(*group.summary(score)) for score in scores]
        table.append([group.name, *group.options.values(), group.seeds, *values])
    return [list(map(printable, row)) for row in table]


def _numbers(group: Group, scores: Sequence[str]) -> dict[str, Any]:
    row: dict[str, Any] = {"runs": group.name, **group.options, "seeds": group.seeds}
    for score in scores:
        row[score], row[f"{score} sd"] = group.summary(score)
    return row


def _aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _markdown(table: Table) -> str:
    lines = [f"| {' | '.join(map(as_text, row))} |\n" for row in table]
    return "".join([lines[0], "|---" * len(table[0]) + "|\n", *lines[1:]])


def _latex(table: Table) -> str:
    def escaped(cell: str) -> str:
        return re.sub(".", lambda mark: _LATEX.get(mark[0], mark[0]), cell)

    header, *body = (" & ".join(map(escaped, row)) + r" \\" for row in table)
    lines = [rf"\begin{{tabular}}{{{'l' * len(table[0])}}}", r"\hline", header, r"\hline"]
    return "\n".join([*lines, *body, r"\hline", r"\end{tabular}", ""])


def _page(table: Table, runs: Sequence[Scored]) -> str:
    logs = {
        f"{number}. {run.folder.resolve().name}": read_metrics(run.folder)
        for number, run in enumerate(runs, 1)
    }
    plotted = [("train", "loss"), ("train", "lr"), ("eval", "loss")]
    plotted += dict.fromkeys(("eval", run.main) for run in runs)
    charts = [
        curves(f"{split} {name}", {run: curve_of(rows, split, name) for run, rows in logs.items()})
        for split, name in plotted
    ]
    return render("comparison.html", table=table, names=list(logs), charts=filter(None, charts))
