import pickle

import numpy as np
import pytest
import torch

from common.errors import UserError
from common.pickles import read_plain_pickle

GRID = np.arange(6).reshape(2, 3)
SAVED = [
    ("é.jpg", np.float32([1.5, 2]), {"n": np.int64(7)}),
    GRID.astype(">i2"),
    GRID.T,
    np.empty(0),
    None,
]
PLAIN = [("é.jpg", [1.5, 2], {"n": 7}), GRID.tolist(), GRID.T.tolist(), [], None]


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol_gives_plain_data(protocol, tmp_path):
    (tmp_path / "labels.p").write_bytes(pickle.dumps(SAVED, protocol))
    assert read_plain_pickle(tmp_path / "labels.p") == PLAIN


@pytest.mark.parametrize("zipped", [False, True])
def test_both_of_torchs_formats(zipped, tmp_path):
    torch.save(SAVED, tmp_path / "labels.pth", _use_new_zipfile_serialization=zipped)
    assert read_plain_pickle(tmp_path / "labels.pth") == PLAIN


def test_python_2s_strings(tmp_path):
    (tmp_path / "refs.p").write_bytes(b"(lp0\n(dp1\nS'sent'\np2\nVcaf\xe9\np3\nsa.")
    assert read_plain_pickle(tmp_path / "refs.p") == [{"sent": "café"}]


def test_a_function_that_the_file_names_is_not_called(tmp_path):
    class Call:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    (tmp_path / "labels.p").write_bytes(pickle.dumps([Call()]))
    with pytest.raises(UserError, match=r"labels\.p: holds a pickled _?io\.open"):
        read_plain_pickle(tmp_path / "labels.p")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps(np.array([{}], dtype=object)), "holds a NumPy array of object"),
        (pickle.dumps(SAVED)[:-20], "not a readable pickle"),
        (b"", "not a readable pickle"),
        (b"<html>Quota exceeded</html>", "not a readable pickle"),
    ],
    ids=["objects", "cut short", "empty", "a web page"],
)
def test_other_files_are_named(content, message, tmp_path):
    (tmp_path / "labels.p").write_bytes(content)
    with pytest.raises(UserError, match=rf"labels\.p: {message}"):
        read_plain_pickle(tmp_path / "labels.p")
