import functools
import http.server
import threading
from pathlib import Path

import pytest
import torch

from common.errors import UserError
from common.weights import fetch_file, load_strictly, read_tensors
from tests.support.toy import Toy, ToyConfig


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickled_objects_are_never_loaded(tmp_path):
    torch.save(
        {"model": {"w": torch.ones(1)}, "extra": Touch(tmp_path / "ran")}, tmp_path / "odd.pt"
    )
    with pytest.raises(UserError, match="pickled objects"):
        read_tensors(tmp_path / "odd.pt", "model")
    assert not (tmp_path / "ran").exists()


def test_a_file_cut_short_is_named(tmp_path):
    torch.save({"w": torch.ones(999)}, tmp_path / "half.pt")
    (tmp_path / "half.pt").write_bytes((tmp_path / "half.pt").read_bytes()[:2000])
    with pytest.raises(UserError, match=r"half\.pt: not a readable checkpoint"):
        read_tensors(tmp_path / "half.pt")


def test_a_partial_fit_names_each_kind_of_difference():
    with pytest.raises(
        UserError, match=r"missing \(bias\).*unexpected \(other\).*weight is \[2\], not \[1, 1\]"
    ):
        load_strictly(
            torch.nn.Linear(1, 1), {"weight": torch.ones(2), "other": torch.ones(1)}, "file"
        )


def test_an_address_is_downloaded_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    torch.save({"module.w": torch.ones(1)}, tmp_path / "w.pth.tar")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        fetch_file(f"{address}/w.pth.tar")
        with pytest.raises(UserError, match="could not be downloaded"):
            fetch_file(f"{address}/absent.pt")
        server.shutdown()
    assert list(read_tensors(fetch_file(f"{address}/w.pth.tar"))) == ["w"]


def test_an_export_opens_from_a_folder_or_a_hub_id(tmp_path, monkeypatch):
    model = Toy(ToyConfig(dropout=0.3))
    model.save_pretrained(tmp_path / "toy")
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda repository, name: tmp_path / "toy" / name
    )
    for source in (tmp_path / "toy", "someone/toy"):
        opened = Toy.from_pretrained(source)
        assert opened.config == model.config and not opened.training
        torch.testing.assert_close(opened.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"toy"', '"other"', "not the config"),
        ('version": 1', 'version": 9', "newer release"),
        ("dropout", "x", "'x'"),
    ],
)
def test_a_foreign_config_is_refused(old, new, message, tmp_path):
    Toy(ToyConfig()).save_pretrained(tmp_path / "toy")
    config = tmp_path / "toy" / "config.json"
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        Toy.from_pretrained(tmp_path / "toy")
