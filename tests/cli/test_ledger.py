import shutil

import numpy as np
import pytest

import npm_toolkit as nt
from npm_toolkit.privacy.accounting import Charge, Guarantee

CREATE = "ledger create l --epsilon 2 --delta 1e-6"


def charge(note):
    guarantee = Guarantee(1.0, 1e-6, 0.0)
    ledger = nt.Ledger.open("l", note=note, command="svd")
    ledger._charge(Charge(guarantee, guarantee.cost, nt.Row(1).key, unit="Row"))


def test_the_report_is_the_same_as_from_python(cli):
    assert "--items" in cli(CREATE).err
    assert "No releases yet" in cli("ledger show l").out
    charge("Spring")
    report = nt.Ledger.open("l").report()
    assert cli("ledger show l").out == f"{report}\n"
    assert cli("ledger show l --format markdown").out == f"{report.to_markdown()}\n"
    assert cli("ledger show l --json").json() == cli("ledger show l --format json").json() == report.to_dict()
    assert all(part in str(report) for part in ("Spring", "svd", "Row", "ε = 1 of 2", "does not cover"))


def test_a_note_stays_text(cli):
    cli(CREATE)
    charge(note := "a|b\n# *c* <b> [d](e) \x1b[2J\u202e")
    assert r"a|b\n# *c* <b> [d](e) \x1b[2J\u202e" in cli("ledger show l").out
    assert r"| a\|b\\n# \*c\* &lt;b&gt; \[d\](e) \\x1b" in cli("ledger show l --format markdown").out
    assert cli("ledger show l --json").json()["releases"][0]["note"] == note


def test_record_and_split(cli):
    cli(f"{CREATE} --pure-epsilon 1")
    assert "charge 1" in cli("ledger record l --note counts --epsilon 0.4").out
    cli("ledger record l --note means --mu 0.1")
    assert cli("ledger split l 2 --delta 0").out == "0.3\n"
    assert float(cli("ledger split l 12").out) == nt.Ledger.open("l").split(12)
    assert "reserved for pure releases" in cli("ledger show l").out


def test_inspect_shows_a_ledger_that_was_restored(cli, tmp_path):
    np.save("x.npy", np.ones((5000, 3)))
    run = "svd x.npy -k 1 --max-norm 2 --epsilon 0.5 --delta 1e-6 --out"
    cli(f"{CREATE} --pure-epsilon 0.5")
    cli(f"{run} first --ledger {tmp_path / 'l'}")
    shutil.copy("l", "backup")
    cli(f"{run} second --ledger l --delta 0")
    assert str(tmp_path) not in (tmp_path / "first/receipt.json").read_text(encoding="utf-8")
    for release in ("second", next((tmp_path / "second").glob("*.npz"))):
        assert "number 2" in cli(f"inspect {release} --ledger l").err
    shutil.copy("backup", "l")
    assert "number 1" in cli("inspect first --ledger l").err
    assert "older copy" in cli("inspect second --ledger l", fails=True).err
    cli("ledger record l --note takes-its-number --epsilon 0.5")
    assert "older copy" in cli("inspect second --ledger l", fails=True).err
    cli("ledger create other --epsilon 2 --delta 1e-6")
    assert "was charged to" in cli("inspect first --ledger other", fails=True).err
    cli(f"{run} third")
    assert "names no ledger" in cli("inspect third --ledger l", fails=True).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (CREATE, "never overwrites"),
        ("ledger show other", "no ledger"),
        ("ledger show l --json --format markdown", "one of them"),
        ("ledger create no/l --epsilon 1 --delta 0", "does not exist"),
        ("ledger create m --epsilon 1 --delta 1e-6 --selection-delta 1e-6", "a part of delta"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(cli, tmp_path, line, message):
    cli(CREATE)
    assert message in cli(line, fails=True).err
    assert [path.name for path in tmp_path.iterdir()] == ["l"]
