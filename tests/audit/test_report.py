"""The audit as a whole: it passes, it leaves nothing out, and the command reports a failure."""

import ast
import inspect
import json
import pkgutil
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
from numba.extending import is_jitted

import npm_toolkit
from npm_toolkit import privacy
from npm_toolkit.audit import forms, report
from npm_toolkit.audit.cases import all_cases
from npm_toolkit.cli import main
from npm_toolkit.data.matrix import kernels as matrix_kernels
from npm_toolkit.privacy import kernels as rounding_kernels
from npm_toolkit.privacy.budget import Budget, Score, Sensitive
from npm_toolkit.privacy.handle import Handle, PrivacyParameters
from npm_toolkit.privacy.integers import Grid

PACKAGE = Path(npm_toolkit.__file__).parent
CASES = {case.name: case for case in all_cases() if case.delta}


def command(capsys, *flags):
    with pytest.raises(SystemExit) as stop:
        main(["audit", *flags])
    return stop.value.code or 0, *capsys.readouterr()


def subclasses(base):
    return [found for child in base.__subclasses__() for found in (child, *subclasses(child))]


def queries():
    """Return each handle's public methods by their code. Those are its queries and its views."""
    for module in pkgutil.walk_packages(privacy.__path__, f"{privacy.__name__}."):
        import_module(module.name)
    owners = {owner for handle in subclasses(Handle) for owner in handle.__mro__} - set(Handle.__mro__)
    return {
        inspect.unwrap(method).__code__: (owner, name)
        for owner in owners
        if owner.__module__.startswith("npm_toolkit.")
        for name, method in vars(owner).items()
        if inspect.isfunction(method) and not name.startswith("_")
    }


def kernels():
    """Return the module and name of each compiled kernel that reads raw data and that Python calls."""
    modules = matrix_kernels, rounding_kernels
    assert set(PACKAGE.rglob("*kernel*.py")) <= {Path(module.__file__) for module in modules}
    found = [(module, name) for module in modules for name, value in vars(module).items() if is_jitted(value)]
    inner = {called for module, name in found for called in getattr(module, name).py_func.__code__.co_names}
    return [(module, name) for module, name in found if name not in inner]


def private_calls():
    """Yield the file and lines of each call that makes a handle, a budget or a query, or spends."""
    makers = {
        "PrivacyParameters",
        "Budget",
        "Sensitive",
        "Score",
        *(handle.__name__ for handle in subclasses(Handle)),
    }
    spenders = tuple(
        f"{holder}.{name}"
        for holder in ("budget", "whole")
        for name, method in vars(Budget).items()
        if inspect.isfunction(method) and "_charge" in method.__code__.co_names and name[0] != "_"
    )
    assert "budget.release" in spenders
    for path in PACKAGE.rglob("*.py"):
        if not path.is_relative_to(PACKAGE / "audit"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
                if called.split(".")[-1] in makers or called.endswith(spenders):
                    yield str(path), range(node.lineno, node.end_lineno + 1)


def test_quick_audit_passes_and_reaches_every_query_kernel_and_entry_point(capsys, monkeypatch):
    methods, places = queries(), list(private_calls())
    run_lines, run_code = set(), set()

    def noted(function):
        def wrapper(*args, **options):
            run_code.add(inspect.unwrap(function).__code__)
            frame = sys._getframe()
            while frame := frame.f_back:
                run_lines.add((frame.f_code.co_filename, frame.f_lineno))
            return function(*args, **options)

        return wrapper

    made = [(kind, "__init__") for kind in (PrivacyParameters, Budget, Sensitive, Score)]
    for owner, name in (*made, (Budget, "_charge"), *methods.values()):
        monkeypatch.setattr(owner, name, noted(getattr(owner, name)))
    compiled, run_kernels = kernels(), set()

    def counted(name, kernel, *args):
        run_kernels.add(name)
        return kernel(*args)

    for module, name in compiled:
        monkeypatch.setattr(module, name, partial(counted, name, getattr(module, name)))
    code, out, err = command(capsys, "--quick", "--json")
    findings = json.loads(out)["findings"]
    assert (code, json.loads(out)["passed"]) == (0, True), err

    assert len(methods) > 25
    assert len(places) > 40
    assert compiled
    missed = [f"{owner.__name__}.{name}" for key, (owner, name) in methods.items() if key not in run_code]
    missed += [f"{file}:{at[0]}" for file, at in places if not any((file, line) in run_lines for line in at)]
    missed += [name for _, name in compiled if name not in run_kernels]
    assert not missed, "Add a case to npm_toolkit/audit/cases.py that runs these."
    # Neighbours that hardly move the releases would pass whatever the noise.
    assert all(
        0.4 < finding["reached"] / finding["epsilon"] <= 1 for finding in findings if not finding["runs"]
    )
    tried = {name for finding in findings for name in finding["forms"] + finding["skipped"]}
    assert tried == {form.name for form in vars(forms).values() if isinstance(form, forms.Form)}


def test_command_says_which_forms_need_a_missing_package(capsys, monkeypatch):
    monkeypatch.setattr(report, "all_cases", lambda: [CASES["SVD, Row, covariance"]])
    monkeypatch.setattr(report, "SINGLE_RELEASES", ())
    monkeypatch.setattr(forms, "find_spec", lambda package: None)
    code, out, err = command(capsys, "--quick", "--json")
    (finding,) = json.loads(out)["findings"]
    assert (code, finding["skipped"]) == (0, ["a Dask array"])
    assert "a Dask array" not in finding["forms"]
    assert "Not tried: a Dask array" in err


def test_command_prints_bounds_and_fails_on_a_fault(capsys, monkeypatch):
    monkeypatch.setattr(report, "all_cases", lambda: [CASES["SVD, Row, covariance, unrefined"]])
    monkeypatch.setattr(report, "SINGLE_RELEASES", ())
    code, out, _ = command(capsys, "--runs", "20", "--seed", "1")
    assert code == 0
    assert out.splitlines()[1].split()[-6:] == ["1e-06", "1", "0.00", "1.00", "20", "ok"]

    monkeypatch.setattr(Grid, "limits", lambda self, counts: 2 * self.steps**2 / counts)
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
