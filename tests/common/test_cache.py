import multiprocessing

import numpy as np
import pytest

from common.cache import ArrayCache, stamp
from common.errors import UserError


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_an_array_is_built_once_and_again_when_its_source_changes(tmp_path):
    source, cache, builds = tmp_path / "source", ArrayCache(tmp_path / "cache"), []

    def read():
        return cache.get(
            "key", stamp([source]), lambda: builds.append(1) or np.array(list(source.read_bytes()))
        )

    source.write_bytes(b"ab")
    read()
    read()[:] = 0
    assert (read().tolist(), len(builds)) == ([97, 98], 1)
    source.write_bytes(b"abc")
    assert (read().tolist(), len(builds), len(entries(cache.folder))) == ([97, 98, 99], 2, 1)
    assert cache.find("another key", stamp([source])) is None
    with pytest.raises(UserError, match="gone: no such file"):
        stamp([tmp_path / "gone"])


@pytest.mark.parametrize("size", [0, 40, 200])
def test_an_entry_cut_short_is_rebuilt(tmp_path, size):
    cache = ArrayCache(tmp_path)
    cache.put("key", "1", np.zeros(100))
    (entry,) = entries(tmp_path)
    entry.write_bytes(entry.read_bytes()[:size])
    assert cache.get("key", "1", lambda: np.ones(100)).sum() == cache.find("key", "1").sum() == 100


def test_without_a_folder_nothing_is_kept():
    assert [ArrayCache(None).get("key", "1", lambda n=n: np.array(n)) for n in (1, 2)] == [1, 2]


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"the cache could not be written .*file"):
        ArrayCache(tmp_path / "file").put("key", "1", np.zeros(1))


def _write_and_read(folder):
    for number in range(20):
        ArrayCache(folder).put("key", "1", np.full(20_000, number))
        found = ArrayCache(folder).find("key", "1")
        assert found.shape == (20_000,) and found.min() == found.max()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_that_write_one_entry_never_see_part_of_it(tmp_path):
    writers = [
        multiprocessing.get_context("fork").Process(target=_write_and_read, args=[tmp_path])
        for _ in range(3)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0, 0, 0]
    assert len(entries(tmp_path)) == 1
