"""``inspect`` checks a result or a release, ``audit`` the mechanisms, and ``demo`` shows them at work."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import npm_toolkit as nt
from npm_toolkit.cli import options
from npm_toolkit.cli.console import as_json, on_terminal, print_result, print_rows, print_text, say
from npm_toolkit.cli.model_commands import print_model
from npm_toolkit.cli.outputs import check_outputs
from npm_toolkit.storage.folder import RECEIPT, verify_folder

# Fewer runs could not show an ε above the claim of 1, however little noise there was.
_FEWEST_RUNS = 20
_RUNS = 2 * _FEWEST_RUNS


def inspect(
    path: Annotated[Path, typer.Argument(metavar="FILE|DIR", help="A saved result, or a release's folder.")],
    json: options.Json = False,
    plot: options.Plot = None,
    ledger: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Check that this ledger holds the release's charge.")
    ] = None,
) -> None:
    """Describe a saved result and its privacy guarantee, or check a release's files against its receipt."""
    if path.is_dir() or (path.name == RECEIPT and path.exists()):
        options.refuse("is for a saved result, not a folder", plot=plot)
        _inspect_folder(path if path.is_dir() else path.parent, json, ledger)
        return

    check_outputs([path], plot=plot)
    result = nt.load(path)
    trace = getattr(result, "trace", None) or getattr(result, "trace_", ())
    receipt = getattr(result, "receipt", None) or getattr(result, "receipt_", None)
    if ledger:
        _check_charges(receipt.to_dict() if receipt else {}, ledger)
    stated = {"receipt": receipt and receipt.to_dict(), "trace": list(map(asdict, trace))}
    if isinstance(result, nt.Model):
        print_model(result, json, **stated)
    else:
        about = {"kind": type(result).__name__, "description": repr(result)}
        caveat = "Not private: this result reveals the rows that it was fitted to."
        print_result(json, about | stated, [], repr(result), receipt or caveat)
    if plot:
        nt.plots.save(nt.plots.trace(trace), plot)


def _check_charges(receipt: dict[str, Any], path: Path) -> None:
    """Raise unless the ledger is named by the receipt, and holds every charge for which it is named."""
    report = nt.Ledger.open(path).report()
    held = [(number, charge.id) for number, charge in enumerate(report.account.charges, 1)]
    calls = list(_calls(receipt))
    named = [call for call in calls if call.get("ledger_id") == report.ledger_id]
    if not named:
        others = ", ".join(sorted({str(call["ledger_id"]) for call in calls if call.get("ledger_id")}))
        raise ValueError(
            f"{path} is the ledger {report.ledger_id}, and this release was charged to {others}."
            if others
            else "This release names no ledger: it was charged to none, or by a version that did not say."
        )
    for call in named:
        if (call.get("charge_number"), call.get("charge_id")) not in held:
            raise ValueError(
                f"This release is charge {call.get('charge_number')} of {path}, which does not hold it. The "
                "file is an older copy, or was restored from one, and shows too little as spent. Put back "
                "the copy that has every release."
            )
    numbers = ", ".join(str(call["charge_number"]) for call in named)
    say(f"{path} holds this release's charge: number {numbers}.")
    if len(named) < len(calls):
        say(f"Not charged to it: {len(calls) - len(named)} of the {len(calls)} releases that this contains.")


def _calls(receipt: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the receipt of each private call that went into a release."""
    parts = receipt.get("parts") or receipt.get("runs") or []
    if not parts:
        yield receipt
    for part in filter(None, [*parts, receipt.get("earlier")]):
        yield from _calls(part)


def _inspect_folder(folder: Path, json: bool, ledger: Path | None) -> None:
    record, states = verify_folder(folder)
    faults = [
        f"{folder / name} {'is missing' if state == 'missing' else 'differs from its receipt'}"
        for name, state in states.items()
        if state in ("missing", "differs")
    ]
    if faults:
        raise ValueError(f"{'; '.join(faults)}. Do not publish this release: restore its files.")
    if ledger:
        _check_charges(record, ledger)
    if json:
        print(as_json({"receipt": record, "files": states}))
    else:
        print_text(record["statement"])
        if "date" in record:
            command = shlex.join(map(str, record.get("arguments", [])))
            print_text(f"Made {record['date']} by npm-toolkit {record.get('version')}: {command}")
        remarks = dict.fromkeys(record.get("personal_files", []), ", NOT PUBLISHABLE")
        print_rows((name, state + remarks.get(name, "")) for name, state in states.items())
    if "no hash" in states.values():
        say("Warning: This receipt has no hashes, so the files' contents were not checked.")


def audit(
    quick: Annotated[
        bool,
        typer.Option(
            "--quick", help="A short, seeded form: each mechanism meets two of its neighbours, once."
        ),
    ] = False,
    runs: Annotated[
        int | None,
        typer.Option(help=f"Runs of each mechanism on each neighbour. {_RUNS} by default.", min=_FEWEST_RUNS),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Repeat an audit exactly.", min=0)] = None,
    json: options.Json = False,
) -> None:
    """Test every mechanism on worst-case neighbours, and print a 95% lower bound on ε beside its claim."""
    from npm_toolkit.audit.report import COPIES, QUICK_COPIES, run_audit

    if quick:
        options.refuse("is for the full audit. Drop it, or drop --quick", runs=runs)
    settings = (0, QUICK_COPIES, seed or 0) if quick else (runs or _RUNS, COPIES, seed)
    findings = list(run_audit(*settings, progress=on_terminal()))
    failed = [finding for finding in findings if finding.faults]
    header = "mechanism", "δ", "claimed ε", "95% lower bound", "ε reached", "runs", "checks"
    verdict = {"passed": not failed, "findings": list(map(asdict, findings))}
    print_result(json, verdict, [header, *map(_audit_row, findings)])
    if skipped := sorted({form for finding in findings for form in finding.skipped}):
        say(f"Not tried: {' and '.join(skipped)}. To audit Dask input too, install the dask extra.")
    for finding in failed:
        for check, sentence in finding.faults.items():
            say(f"{finding.name}, δ = {finding.delta:g}, failed the {check} check. {sentence}")
    if failed:
        say(f"Error: {len(failed)} of {len(findings)} claims failed the audit.")
        raise typer.Exit(1)
    say(f"All {len(findings)} claims passed. An audit can find a fault, and cannot prove that there is none.")


def _audit_row(finding: Any) -> tuple[object, ...]:
    measured = ("-" if value is None else f"{value:.2f}" for value in (finding.lower_bound, finding.reached))
    runs = f"{finding.runs:,}" if finding.runs else "-"
    verdict = f"FAILED: {', '.join(finding.faults)}" if finding.faults else "ok"
    return finding.name, finding.delta, finding.epsilon, *measured, runs, verdict


def demo(
    out: Annotated[Path | None, typer.Option(help="Save the pictures in this folder.", metavar="DIR")] = None,
    device: options.Device = None,
) -> None:
    """Run each use on bundled and generated data, each beside its non-private baseline."""
    from npm_toolkit.cli.demonstration import demonstrate

    demonstrate(out, device)
