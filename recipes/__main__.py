"""List the recipes, copy one to edit it, verify a hardware config, or compare runs."""

from __future__ import annotations

import argparse
import ast
import itertools
import re
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).parent
CONFIGS = HERE.parent / "accelerate_configs"
SCRIPTS = {path.stem: path for path in sorted(HERE.glob("[a-z]*.py"))}


def folder_of(script: Path) -> Path | None:
    """Return the folder that a script imports its model from."""
    found = re.search(r"^from recipes\.(\w+)", script.read_text(encoding="utf-8"), re.MULTILINE)
    return HERE / found[1] if found else None


def presets_of(script: Path) -> list[str]:
    if folder := folder_of(script):
        return sorted(path.stem for path in folder.glob("presets/*.yaml"))
    line = re.search(r"^PRESETS\b.*", script.read_text(encoding="utf-8"), re.MULTILINE)
    return re.findall(r'"(\w+)": [A-Z]', line[0]) if line else []


def list_everything() -> None:
    # The scripts are read, not imported, which would take seconds.
    print("Recipes")
    for name, script in SCRIPTS.items():
        summary = (
            (ast.get_docstring(ast.parse(script.read_bytes())) or "")
            .partition("\n")[0]
            .partition(" docs/")[0]
        )
        print(f"  {name}: {summary}\n    presets: {', '.join(presets_of(script))}")
    print("\nHardware configs")
    for path in sorted([*CONFIGS.glob("*.yaml"), *CONFIGS.glob("*.sh")]):
        summary = next(
            line for line in path.read_text(encoding="utf-8").splitlines() if line.startswith("# ")
        )
        print(f"  {path.name}: {summary[2:]}")


def copy(name: str, target: Path) -> None:
    """Write the script, its folder and the hardware configs. The copy imports our `common`."""
    script, folder = SCRIPTS[name], folder_of(SCRIPTS[name])
    sources = [
        script,
        *(
            path
            for path in (folder.rglob("*") if folder else [])
            if path.suffix in (".py", ".yaml")
        ),
    ]
    copies = {target / source.relative_to(HERE): source for source in sources}
    if taken := [path for path in copies if path.exists()]:
        sys.exit(f"error: {taken[0]} exists already; nothing was copied")
    for path, source in copies.items():
        text = source.read_text(encoding="utf-8").replace(f"recipes/{script.name}", script.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            text.replace(f"recipes.{folder.name}", folder.name) if folder else text,
            encoding="utf-8",
        )
    (target / CONFIGS.name).mkdir(exist_ok=True)
    for source in [*CONFIGS.glob("*.yaml"), *CONFIGS.glob("*.sh")]:
        if not (
            target / CONFIGS.name / source.name
        ).exists():  # an earlier copy's may have been edited
            shutil.copy(source, target / CONFIGS.name)
    print(f"Copied to {target}. There, run: accelerate launch {script.name}")


def run_verify(words: list[str]) -> None:
    from .commands.verify import verify

    parser = argparse.ArgumentParser(
        "python -m recipes verify",
        usage="%(prog)s --config_file FILE [--num_processes N] [RECIPE]",
        description="Other flags go to `accelerate launch`. RECIPE defaults to object_counting.",
        allow_abbrev=False,
    )
    parser.add_argument("--config_file", required=True, help="the hardware config")
    parser.add_argument("--output_dir", type=Path, default="runs/verify", help="shared by machines")
    arguments, rest = parser.parse_known_args(words)

    named = [word for word in rest if word in SCRIPTS]
    flags = [word for word in rest if word not in SCRIPTS]
    for before, word in itertools.pairwise(["", *flags]):
        if not word.startswith("-") and (not before.startswith("-") or "=" in before):
            parser.error(f"{word} is no recipe; choose from {', '.join(SCRIPTS)}")
    if not Path(arguments.config_file).is_file():
        sys.exit(f"error: {arguments.config_file}: no such file")

    recipe = named[0] if named else "object_counting"
    sys.exit(0 if verify(arguments.config_file, recipe, flags, arguments.output_dir) else 1)


def run_compare(arguments: argparse.Namespace) -> None:
    from common.errors import UserError, printable

    from .commands.compare_outputs import compare

    try:
        compare(arguments.runs, arguments.metrics, arguments.out)
    except UserError as error:
        sys.exit(f"error: {printable(str(error))}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m recipes", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="show the recipes, their presets and the hardware configs")

    copying = commands.add_parser(
        "copy", help="write a recipe's script, its folder and the hardware configs"
    )
    copying.add_argument("recipe", choices=SCRIPTS)
    copying.add_argument("folder", type=Path)

    commands.add_parser("verify", help="prove a hardware config against one process")

    comparing = commands.add_parser("compare", help="tabulate runs, joining their seeds")
    comparing.add_argument("runs", nargs="+", type=Path, help="folders of runs or evaluations")
    comparing.add_argument("--metrics", nargs="+", default=[], help="or `all` (default: the main)")
    comparing.add_argument("--out", nargs="+", default=[], type=Path, help=".csv .md .tex or .html")

    try:
        if sys.argv[1:2] == ["verify"]:  # it passes on the flags that it does not know
            run_verify(sys.argv[2:])
        arguments = parser.parse_args()
        match arguments.command:
            case "list":
                list_everything()
            case "copy":
                copy(arguments.recipe, arguments.folder.expanduser())
            case "compare":
                run_compare(arguments)
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}")


if __name__ == "__main__":
    main()
