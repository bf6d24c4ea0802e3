import json
import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dp_accounting import GaussianDpEvent, get_sigma_gaussian
from dp_accounting.pld import PLDAccountant

import npm_toolkit as nt

SCRIPT = Path(__file__).parents[2] / "scripts" / "private_clustering.py"


@pytest.mark.parametrize(("unit", "n"), [("--max-change 0.01", 200), ("--max-norm 1", 6000)])
def test_a_sweep_states_its_total_cost(unit, n, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    points, truth = nt.datasets.union_of_subspaces(n, 20, 2, 4, seed=0)
    np.savetxt("x.txt", points, delimiter=",", header=",".join(f"x{n}" for n in range(points.shape[1])))
    np.savetxt("truth.txt", truth, fmt="%d")
    flags = f"x.txt -k 2 --components 8 {unit} --seed 0 --epsilons 2,1 --delta 1e-6 --truth truth.txt --out o"
    monkeypatch.setattr("sys.argv", [SCRIPT.name, *flags.split()])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(SCRIPT), run_name="__main__")
    out, err = capsys.readouterr()
    assert not stop.value.code, err

    oracle = PLDAccountant(value_discretization_interval=1e-3)
    for epsilon in (1, 2):
        oracle.compose(GaussianDpEvent(get_sigma_gaussian(epsilon, 1e-6)))
    stated = float(re.search(r"together cost ε = ([\d.]+)", out)[1])
    assert stated == pytest.approx(oracle.get_epsilon(1e-6), abs=0.005)
    assert min(map(float, re.findall(r"([\d.]+)%", out))) > 90
    assert list(pd.read_csv("o/labels.csv")) == ["id", "ε = 1", "ε = 2"]
    assert Path("o/coherence.png").exists()
    page = Path("o/report.html").read_text("utf-8")
    assert all(text in page for text in ("It combines 2 releases", "at ε = 1</h2>", "at ε = 2</h2>"))
    assert "could not be drawn" not in err


def test_a_sweep_by_person_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    points, truth = nt.datasets.union_of_subspaces(1000, 5, 2, 2, seed=0)
    pd.DataFrame(points, columns=list("abcde")).assign(who=np.arange(1000) // 2).to_csv("x.csv", index=False)
    np.savetxt("truth.txt", truth, fmt="%d")
    flags = "x.csv -k 2 --max-norm 1 --person-column who --epsilons 8 --delta 1e-6 --truth truth.txt --out o"
    monkeypatch.setattr("sys.argv", [SCRIPT.name, *flags.split(), "--seed", "0"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(SCRIPT), run_name="__main__")
    assert re.search("Protects: all the rows of one person.*'who'", capsys.readouterr().out)


def test_a_sweep_is_afforded_whole_or_not_started(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    points, truth = nt.datasets.union_of_subspaces(1000, 5, 2, 2, seed=0)
    np.save("x.npy", points)
    np.savetxt("truth.txt", truth, fmt="%d")
    ledger = nt.Ledger.create("l.db", 10, 1e-6)
    flags = "x.npy -k 2 --max-norm 1 --delta 1e-6 --truth truth.txt --out o --ledger l.db --epsilons"
    for epsilons, charged in ("8,9", False), ("4,5", True):
        monkeypatch.setattr("sys.argv", [SCRIPT.name, *flags.split(), epsilons])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(SCRIPT), run_name="__main__")
        assert (not stop.value.code) == (ledger.spent > 0) == charged, capsys.readouterr().err
    receipt = json.loads(Path("o/receipt.json").read_text())
    assert receipt["epsilon"] == pytest.approx(ledger.spent)
    assert receipt["files"] == ["coherence.png", "model-4.npz", "model-5.npz", "report.html"]
    assert receipt["personal_files"] == ["labels.csv"]
    assert list(receipt["sha256"]) == receipt["files"]


def test_a_sweep_of_a_table_finds_the_number_of_clusters(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    truth = np.arange(4000) % 2
    values = np.random.default_rng(0).normal(1 + truth[:, None], [0.1, 0.1]) * [30, 2e4]
    pd.DataFrame(values, columns=["age", "pay"]).assign(town="a").to_csv("x.csv", index=False)
    Path("s.toml").write_text('columns = ["age", "pay"]\n')
    flags = "x.csv --schema s.toml -k auto --epsilons 2,4 --delta 1e-6 --out o --seed 0"
    monkeypatch.setattr("sys.argv", [SCRIPT.name, *flags.split()])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(SCRIPT), run_name="__main__")
    out, err = capsys.readouterr()
    assert not stop.value.code, err
    assert re.findall(r"^ε = \d +(\d+)", out, re.M) == ["2", "2"]
    assert sorted(nt.load("o/model-2.npz").centres[:, 0]) == pytest.approx([30, 60], abs=1)
    assert json.loads(Path("o/receipt.json").read_text())["personal_files"] == ["labels.csv"]
