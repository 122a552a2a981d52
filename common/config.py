"""From a command line to options: the dataclass's defaults, then a config file, then flags."""

from __future__ import annotations

import argparse
import dataclasses
import difflib
import inspect
import re
import sys
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import yaml
from transformers import HfArgumentParser

from .engine.original_flags import refuse_original_config, translated
from .engine.record import default_of, has_saved, read_record, stored_config, stored_options
from .engine.sources import is_in_package, is_shipped
from .errors import UserError, first_line
from .files import read_text
from .options import RunOptions

Options = TypeVar("Options", bound=RunOptions)
Presets = Path | Mapping[str, Mapping[str, Any]]  # a folder of YAML files, or each preset's options

_MOST_BYTES = 10_000_000
_OUTRANKED_BY = {
    "epochs": "max_steps",
    "eval_every": "eval_every_epochs",
    "save_every": "save_every_epochs",
}


def parse_options(
    kind: type[Options], presets: Presets, argv: Sequence[str] | None = None
) -> Options:
    """Return the options of this launch. `--config NAME` picks from `presets`."""
    parser = _Parser(kind, presets)
    words = translated(sys.argv[1:] if argv is None else argv, presets, parser.flag_names)
    flags = parser.read(words)
    if flags.get("mode", "train") == "train" and not flags.keys() & {"config", "data"}:
        flags["config"] = "demo"

    # The config file, and over it the flags.
    values: dict[str, Any] = {}
    origins: dict[str, Path] = {}  # the file that gives each value
    if "config" in flags:
        try:
            values = _read_config(_locate(flags["config"], presets, Path()), parser, (), origins)
        except UserError:
            refuse_original_config(flags["config"], presets)
            raise
    values = _overridden(values, flags)
    origins = {name: path for name, path in origins.items() if name not in flags}

    # A run that is already in the output folder keeps its own values.
    output_dir = values.get("output_dir")
    if output_dir is None:
        output_dir = _default_output_dir(values)
    kept = _kept(kind, values, Path(output_dir).expanduser(), origins)

    options = kind(**values | kept)
    options.output_dir = output_dir
    options.given = set(values)
    options.typed = set(flags)
    for name, value in kept.items():
        if value != values.get(name, default_of(kind, name)):
            options.kept[name] = value

    _complete_sources(options)
    if options.mode != "train":
        options.refuse_flags(["test", "with_optimizer"], "it is for training")
    return options


def _overridden(values: Mapping[str, Any], by: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values | by`. A value in another unit must not outrank the one that replaces it."""
    outranking = {_OUTRANKED_BY[name] for name in by.keys() & _OUTRANKED_BY.keys()}
    return {name: value for name, value in values.items() if name not in outranking} | dict(by)


def _default_output_dir(values: Mapping[str, Any]) -> str:
    name = values.get("mode", "train")
    if name == "train":
        name = Path(values.get("config") or values.get("data") or "").stem or "train"
    return str(Path("runs", Path(sys.argv[0]).stem, name))


def _complete_sources(options: RunOptions) -> None:
    """Require what the mode reads. The weights default to the output folder's best model."""
    if options.mode not in ("predict", "export") and options.data is None:
        raise UserError(f"--mode {options.mode} needs --data")
    if options.mode == "predict" and options.input is None:
        raise UserError("--mode predict needs --input")
    if options.mode in ("eval", "predict", "export") and options.weights is None:
        best = Path(str(options.output_dir), "best").expanduser()
        if best.is_dir():
            options.weights = str(best)
        elif not options.HAS_DEFAULT_MODEL:
            raise UserError(f"--mode {options.mode} needs --weights")


def _kept(
    kind: type[RunOptions], values: Mapping[str, Any], folder: Path, origins: Mapping[str, Path]
) -> dict[str, Any]:
    """Return the stored options that stand in for defaults and presets.

    An upgrade must not change those in a run. `origins` has the config file of each of `values`.
    """
    if values.get("mode", "train") != "train":
        return {}
    config = Path(values.get("config") or "").expanduser()
    record = read_record(folder) if has_saved(folder) else None
    if record is None:  # a new run, which may repeat one from its config.yaml
        repeated = read_record(config.parent) if config.name == "config.yaml" else None
        migrated = kind.IN_FORMAT_1 if repeated and repeated["format_version"] == 1 else {}
        return {name: value for name, value in migrated.items() if values.get(name) is None}

    upgraded = set()
    if values.get("config") == stored_config(record, folder):
        is_ours = is_in_package if record["format_version"] == 1 else is_shipped
        upgraded = {name for name, path in origins.items() if is_ours(path.resolve())}
    stored = stored_options(record, kind)
    return {
        name: value
        for name, value in stored.items()
        if values.get(name) is None or name in upgraded
    }


class _Parser(HfArgumentParser):
    """Converts flags and config entries alike, and reports only those that were given."""

    def __init__(self, kind: type[RunOptions], presets: Presets) -> None:
        super().__init__(
            kind,
            allow_abbrev=False,
            usage="%(prog)s [options]",
            description=sys.modules[kind.__module__].__doc__,
            epilog=f"presets: {_preset_names(presets)}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.kind, self.presets = kind, presets
        hints = typing.get_type_hints(kind)
        self.types = {field.name: hints[field.name] for field in dataclasses.fields(kind)}
        self.flag_names = set(self._option_string_actions)
        for action in self._actions:
            if action.help and action.default not in (None, [], argparse.SUPPRESS):
                action.help += f" (default: {action.default})"
            action.default = argparse.SUPPRESS

    def format_help(self) -> str:
        """Group the options under the one-line comments that head them in the dataclasses."""
        titles: dict[str, str] = {}
        for owner in reversed(self.kind.__mro__[:-1]):
            title = "Options"
            for heading, name in re.findall(
                r"^    (?:# (.{1,30})$|(\w+): )", inspect.getsource(owner), re.MULTILINE
            ):
                title = heading or title
                titles.setdefault(name, title)
        formatter = self.formatter_class(prog=self.prog)
        formatter.add_usage(self.usage, [], [])
        formatter.add_text(self.description)
        for title in dict.fromkeys(titles.values()):
            formatter.start_section(title)
            formatter.add_arguments(
                action for action in self._actions if titles.get(action.dest) == title
            )
            formatter.end_section()
        formatter.add_text(self.epilog)
        return str(formatter.format_help())

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        values, unknown = self.parse_known_args(argv)
        if unknown:
            flag = unknown[0].split("=")[0]
            raise UserError(
                f"unknown option {flag}{_suggest(flag, (f'--{name}' for name in self.types))}"
            )
        return vars(values)

    def read_entry(self, name: str, node: yaml.Node) -> Any:
        """Convert by the option's type, not YAML's guess: `1e-4` is a number, and `007` a name."""
        if name not in self.types:
            raise UserError(f"unknown option {name}{_suggest(name, self.types)}")
        is_list = typing.get_origin(self.types[name]) is list
        if node.tag.endswith(":null"):
            if not is_list and type(None) not in typing.get_args(self.types[name]):
                raise UserError(f"{name} needs a value")
            return [] if is_list else None
        items = node.value if is_list and isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise UserError(f"{name} takes {'a flat list' if is_list else 'a single value'}")
        words = [item.value for item in items]
        if self.types[name] is bool:
            words = [{"on": "true", "off": "false"}.get(word.lower(), word) for word in words]
        return self.read([f"--{name}={word}" for word in words]).get(name, [])


def _read_config(
    path: Path | Mapping[str, Any],
    parser: _Parser,
    children: tuple[Path, ...],
    origins: dict[str, Path],
) -> dict[str, Any]:
    """Return the options of a config file and those it extends. `origins` notes each one's file."""
    if not isinstance(path, Path):
        return dict(path)
    if path.resolve() in children:
        raise UserError(f"{path}: `extends` leads back to this file")

    values: dict[str, Any] = {}
    for key, node in _read_yaml(path).value:
        name = re.sub(r"[- ]", "_", str(key.value).lower())
        try:
            if name in values:
                raise UserError(f"{name} is set twice")
            if name == "extends":
                values[name] = _locate(str(node.value), parser.presets, path.parent)
            else:
                values[name] = parser.read_entry(name, node)
        except UserError as error:
            raise UserError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    origins |= dict.fromkeys(values.keys() - origins.keys(), path)
    if "extends" not in values:
        return values
    inherited = _read_config(values.pop("extends"), parser, (*children, path.resolve()), origins)
    return _overridden(inherited, values)


def _read_yaml(path: Path) -> yaml.MappingNode:
    """Return the file's nodes, which know their lines and have not been given types."""
    expected = "expected lines of the form `option: value`"
    text = read_text(path, _MOST_BYTES).replace("\xa0", " ")
    try:
        document = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: not valid YAML ({error.problem})") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path}: not valid YAML ({first_line(error)})") from None
    except RecursionError:
        raise UserError(f"{path}: nested too deeply; {expected}") from None

    if not isinstance(document, yaml.MappingNode):
        raise UserError(f"{path}: {expected}")
    return document


def _locate(name: str, presets: Presets, beside: Path) -> Path | Mapping[str, Any]:
    if not isinstance(presets, Path) and name in presets:
        return presets[name]
    shipped = [presets / f"{name}.yaml"] if isinstance(presets, Path) else []
    for path in (*shipped, beside / Path(name).expanduser()):
        if path.is_file():
            return path
    raise UserError(f"{name}: neither a file nor a preset ({_preset_names(presets)})")


def _preset_names(presets: Presets) -> str:
    if isinstance(presets, Path):
        return ", ".join(sorted(path.stem for path in presets.glob("*.yaml")))
    return ", ".join(sorted(presets))


def _suggest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else "; --help lists them"
