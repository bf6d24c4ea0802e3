"""The audit as a whole: it passes, it leaves nothing out, and the command reports a failure."""

import ast
import json
import sys
from pathlib import Path

import pytest

import npm_toolkit
from npm_toolkit.audit import report
from npm_toolkit.audit.cases import all_cases
from npm_toolkit.cli import main
from npm_toolkit.privacy import row_queries
from npm_toolkit.privacy.budget import Budget
from npm_toolkit.privacy.sensitive import Score, Sensitive

PACKAGE = Path(npm_toolkit.__file__).parent


def command(capsys, *flags):
    with pytest.raises(SystemExit) as stop:
        main(["audit", *flags])
    return stop.value.code or 0, *capsys.readouterr()


def private_calls():
    """Yield the file and lines of each call that builds a sensitive value, makes a budget or spends one."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and path.parent.name != "audit":
                called = ast.unparse(node.func)
                builds = called.split(".")[-1] in ("Sensitive", "Score", "Budget")
                if builds or called.endswith(("budget.release", "budget.select", "budget.direction")):
                    yield str(path), range(node.lineno, node.end_lineno + 1)


def test_quick_audit_passes_and_reaches_every_query_and_release(capsys, monkeypatch):
    reached = set()

    def note_callers(function):
        def wrapper(*args, **options):
            frame = sys._getframe()
            while frame := frame.f_back:
                reached.add((frame.f_code.co_filename, frame.f_lineno))
            return function(*args, **options)

        return wrapper

    for owner, name in (
        (Sensitive, "__init__"),
        (Score, "__init__"),
        (Budget, "__init__"),
        (Budget, "_charge"),
    ):
        monkeypatch.setattr(owner, name, note_callers(getattr(owner, name)))
    code, out, err = command(capsys, "--quick", "--json")
    findings = json.loads(out)["findings"]
    assert (code, json.loads(out)["passed"]) == (0, True), err

    calls = list(private_calls())
    missed = [(file, lines[0]) for file, lines in calls if not any((file, line) in reached for line in lines)]
    assert len(calls) > 30
    assert not missed, "Add a case to npm_toolkit/audit/cases.py that runs these lines."
    # Neighbours that hardly move the releases would pass whatever the noise.
    assert all(0.4 < finding["reached"] <= 1 for finding in findings if not finding["runs"])


def test_command_prints_bounds_and_fails_on_a_fault(capsys, monkeypatch):
    case = next(case for case in all_cases() if case.name == "SVD, Row, covariance, unrefined")
    monkeypatch.setattr(report, "all_cases", lambda: [case])
    monkeypatch.setattr(report, "SINGLE_RELEASES", ())
    code, out, _ = command(capsys, "--runs", "20", "--seed", "1")
    assert code == 0
    assert out.splitlines()[1].split()[-6:] == ["1e-06", "1", "0.00", "1.00", "20", "ok"]

    monkeypatch.setattr(row_queries, "clip_factors", lambda norms, cap: norms.new_ones(norms.shape))
    code, out, err = command(capsys, "--quick")
    assert code == 1
    assert "FAILED: sensitivity" in out
    assert "'covariance' moved by" in err


@pytest.mark.parametrize("flags", [("--quick", "--runs", "50"), ("--runs", "3")])
def test_command_refuses_runs_that_it_would_not_use(capsys, flags):
    code, out, err = command(capsys, *flags)
    assert code
    assert not out
    assert "--runs" in err
