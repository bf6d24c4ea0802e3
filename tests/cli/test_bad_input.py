import json
from pathlib import Path

import numpy as np
import pytest

import npm_toolkit as nt
from npm_toolkit.cli.console import as_json, print_rows, say
from npm_toolkit.data import devices, limits


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "m.npz"
    nt.complete(nt.datasets.ratings(30, 10, 150, seed=0), rank=2, seed=0).save(path)
    return dict(np.load(path))


@pytest.mark.parametrize("low", [9, "1", None])
def test_a_model_with_a_bad_scale_is_damaged(cli, stored, low):
    header = json.loads(stored["header"].tobytes())
    header["scale"]["low"] = low
    np.savez("m.npz", **stored | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    assert "damaged" in cli("inspect m.npz", fails=True).err


def test_a_model_with_a_singular_prior_is_damaged(cli, stored):
    np.savez("m.npz", **stored | {"prior_covariance": 0 * stored["prior_covariance"]})
    assert "damaged" in cli("inspect m.npz", fails=True).err


def test_a_model_that_unpacks_too_far_is_refused(cli, stored, monkeypatch):
    monkeypatch.setattr(limits, "SMALL_BYTES", 1000)
    np.savez_compressed("m.npz", **stored, padding=np.zeros(3 * 10**6))
    assert "unpacks to" in cli("inspect m.npz", fails=True).err


@pytest.mark.parametrize("command", ["svd", "cluster"])
@pytest.mark.parametrize(("nodes", "cause"), [(10**9, "100,000,000"), (10**8 - 1, "needs about")])
def test_too_many_nodes_are_refused(cli, monkeypatch, command, nodes, cause):
    monkeypatch.setattr(devices, "free_bytes", lambda device: 8 * 10**9)
    monkeypatch.setattr("npm_toolkit.data.limits.host_memory", lambda: (8 * 10**9, 8 * 10**9))
    Path("e.txt").write_text("0 1\n1 2\n")
    line = f"{command} e.txt -k 2 --nodes {nodes} --epsilon 1 --delta 1e-6 --out o"
    assert cause in cli(line, fails=True).err


def test_users_text_cannot_act_on_the_terminal(capsys):
    text = "\x1b[2J\x9b\r[bold]é"
    say(text)
    print_rows([(text, 1)])
    out, err = capsys.readouterr()
    assert err == "\\x1b[2J\\x9b\\r[bold]é\n"
    assert out.startswith(err.strip())
    assert "\x9b" not in as_json({"id": text})
    assert json.loads(as_json({"id": text})) == {"id": text}


def test_a_long_cell_is_cut_from_a_message(capsys):
    say(f'Error: "{"x" * 10**5}" is not a number.')
    err = capsys.readouterr().err
    assert len(err) < 1000
    assert err.endswith("is not a number.\n")
