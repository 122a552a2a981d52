from dataclasses import dataclass

import pytest

from common.config import parse_options
from common.errors import UserError
from common.options import RunOptions, option


@dataclass
class Options(RunOptions):
    lr: float = option(0.1, "a rate")
    flip: bool = option(True, "a switch")
    words: list[str] = option([], "a list")


@pytest.fixture
def parse(tmp_path):
    (tmp_path / "demo.yaml").write_text("data: demo\nlr: 0.5\nmax_steps: 7\n")

    def run(*flags, text=None, encoding="utf-8"):
        if text is not None:
            (tmp_path / "mine.yml").write_bytes(text.encode(encoding))
            flags = ("--config", str(tmp_path / "mine.yml"), *flags)
        return parse_options(Options, tmp_path, flags)

    return run


def test_the_demo_runs_without_config_and_data(parse):
    assert (parse().config, parse().lr) == ("demo", 0.5)
    assert (parse("--data", "x").config, parse("--data", "x").lr) == (None, 0.1)


def test_flags_outrank_the_file_which_outranks_its_parent(parse):
    options = parse(
        "--seed",
        "3",
        "--words",
        "b",
        "--words",
        "c",
        text="extends: demo\nseed: 1\nflip: no\nwords: [a]",
    )
    assert (options.lr, options.seed, options.flip, options.words) == (0.5, 3, False, ["b", "c"])
    assert options.given == {"config", "data", "lr", "max_steps", "seed", "flip", "words"}


def test_epochs_replace_an_inherited_length(parse):
    assert parse("--epochs", "2").max_steps is None
    assert parse(text="extends: demo\nepochs: 2").max_steps is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_values_take_the_options_type(parse, encoding):
    options = parse(
        text="# café\r\nlr: 1e-4\r\ndata: 007\r\nwords: [no, 'null', é]\r\npatience:\r\n",
        encoding=encoding,
    )
    assert (options.lr, options.data, options.words, options.patience) == (
        1e-4,
        "007",
        ["no", "null", "é"],
        None,
    )


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        (["--epoch", "3"], None, "unknown option --epoch; did you mean --epochs"),
        (["--lr", "nan"], None, "--lr must be finite"),
        (["--batch_size", "0"], None, "--batch_size must be above 0"),
        (["--config", "nope"], None, r"neither a file nor a preset \(demo\)"),
        (["--mode", "eval", "--data", "x"], None, "needs --weights"),
        (["--mode", "predict"], None, "needs --input"),
        ([], "data: x\nsead: 1", "mine.yml, line 2: unknown option sead; did you mean seed"),
        ([], "seed: 1.5", "line 1: .*invalid int value"),
        ([], "seed: 1\nseed: 2", "line 2: seed is set twice"),
        ([], "lr: [1, 2]", "lr takes a single value"),
        ([], "lr:", "lr needs a value"),
        ([], "data: x\n\tlr: 1", "line 2: not valid YAML"),
        ([], "extends: mine.yml", "leads back"),
    ],
)
def test_mistakes_are_named(parse, flags, text, message):
    with pytest.raises(UserError, match=message):
        parse(*flags, text=text)


def test_only_a_typed_flag_is_refused_for_having_no_effect(parse):
    parse(text="data: x\nlr: 1").refuse_flags(["lr"], "nothing trains")
    with pytest.raises(UserError, match="--lr would have no effect: nothing trains"):
        parse("--lr", "1").refuse_flags(["flip", "lr"], "nothing trains")


def test_an_export_decides_the_options_that_the_user_has_not(parse):
    options = parse("--data", "x", "--seed", "3")
    options.adopt({"lr": 0.7, "seed": 3}, "best")
    assert options.lr == 0.7
    with pytest.raises(UserError, match="best has seed 4, but the options ask for 3"):
        options.adopt({"seed": 4}, "best")
