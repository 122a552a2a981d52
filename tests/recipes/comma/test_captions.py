import pytest

from common.errors import UserError
from recipes.comma.captions import Caption, candidates, read_captions

ROLLING = """WEBVTT
Kind: captions

00:00:01.500 --> 00:00:03.900 align:start position:0%
\x20
peel<00:00:01.920><c> the</c><00:00:02.480><c> onion</c>

00:00:03.900 --> 00:00:03.910 align:start position:0%
peel the onion
\x20

00:00:03.910 --> 00:00:05.300 align:start position:0%
peel the onion
stir<00:00:04.080><c> well</c>

00:00:05.300 --> 00:00:05.310 align:start position:0%
stir well
\x20

00:00:05.310 --> 00:00:07.000 align:start position:0%
stir well
stir<00:00:06.000><c> well</c>

00:00:07.000 --> 00:00:07.010 align:start position:0%
\x20
\x20

00:00:07.010 --> 00:00:08.000 align:start position:0%
\x20
42
"""
FILES = {
    "a.srt": "1\n00:00:01,500 --> 00:00:03,000\n{\\an8}<i>Crème</i> &amp;\nsalt < 2 g\n\n"
    "2\n00:01:04,000 --> 00:01:05,250\nNA\n",
    "b.SRT": "1\n0:00:01,5 --> 0:00:03\nCrème & salt < 2 g\n2\n00:01:04,000 --> 00:01:05,250\nNA",
    "a.vtt": "WEBVTT\n\nNOTE a --> b\n\nsecond\n01:04.000 --> 01:05.250 line:0\n<v Cook>NA\n\n"
    "NOTE\nnot said\n\nthe first\n00:01.500 --> 00:03.000\nCrème & salt &lt; 2 g\n",
    "a.csv": "start,end,text\n1.5,3,Crème & salt < 2 g\n10,11,\n64,65.25,NA\n",
    "b.csv": "My captions\n\n Text ;Start;End\nCrème & salt < 2 g;1,5;3\n;;\nNA;1:04;00:01:05,25\n",
}


def read(folder, name, text, encoding="utf-8", newline="\n"):
    (folder / name).write_text(text, encoding=encoding, newline=newline)
    return read_captions(folder / name)


@pytest.mark.parametrize(
    "text", [ROLLING, ROLLING.replace("\n \n", "\n\n")], ids=["as served", "trimmed"]
)
def test_rolling_captions_give_each_line_once(tmp_path, text):
    found = read(tmp_path, "a.vtt", text)
    assert [caption.text for caption in found] == ["peel the onion", "stir well", "stir well", "42"]
    assert found[1] == (3.91, 5.3, "stir well")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-16", "\r\n"), ("cp1252", "\r\n")]
)
def test_formats_agree(tmp_path, name, encoding, newline):
    assert read(tmp_path, name, FILES[name], encoding, newline) == [
        (1.5, 3, "Crème & salt < 2 g"),
        (64, 65.25, "NA"),
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.srt", "1\n00:00:01,000 --> soon\nhello\n", "a.srt, line 2: expected a timing"),
        (
            "a.srt",
            "1\n00:00:05,000 --> 00:00:01,000\nhello\n",
            "line 2: it ends at 1 s, before its start",
        ),
        ("a.vtt", "WEBVTT\n", "a.vtt: no captions found"),
        ("a.csv", "start,end,text\n1,2,a\nx,3,b\n", "line 3, start: expected a number"),
        ("a.csv", "start,end,text\n1,nan,a\n", "line 2, end: nan is not a time"),
        ("a.csv", "1,2,a\n", "no header row with a `text` column"),
    ],
)
def test_faults_are_named(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, text)


def test_a_short_file_repeats_the_end_that_it_did_not_reach_first():
    rows = [Caption(0, 1, "a"), Caption(1, 2, "b")]
    assert candidates(rows, 0, 4) == [0, 1, 1, 1]
    assert candidates(rows, 1, 4) == [0, 0, 0, 1]
