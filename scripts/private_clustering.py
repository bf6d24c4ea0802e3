"""Run private clustering on a file at several ε, and show what each one buys.

python scripts/private_clustering.py points.csv -k 4 --max-norm 1 --epsilons 1,2,4 --delta 1e-6 --out DIR
"""

import math
import sys
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer

import npm_toolkit as nt
from npm_toolkit.cli import options, run
from npm_toolkit.cli.budget_commands import numbers
from npm_toolkit.cli.cluster_commands import cluster_count, clustered_unit
from npm_toolkit.cli.cluster_files import read_rows, with_column_names
from npm_toolkit.cli.console import announce_exact, announce_personal, print_rows
from npm_toolkit.cli.outputs import prepare
from npm_toolkit.cli.write import labelled
from npm_toolkit.diagnostics.clustering import accuracy
from npm_toolkit.privacy.accounting import check_budget
from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.long import read_id_list
from npm_toolkit.reading.matrices import read_matrix
from npm_toolkit.storage.public_receipt import caveat, combined_receipt

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
@options.with_flags(without=("wide", "missing", "columns", "epsilon", "scheduler"))
def sweep(
    matrix_file: options.MatrixFile,
    clusters: Annotated[str, typer.Option("--clusters", "-k", help="A number or, for people, auto.")],
    out: Annotated[
        Path, typer.Option(help="A folder for the labels, plot, report and receipt.", metavar="DIR")
    ],
    layout: Layout,
    flags: options.Run,
    schema_file: options.SchemaFile = None,
    missing: options.Missing = None,
    max_norm: options.MaxNorm = None,
    person_column: options.PersonColumn = None,
    max_change: options.MaxChange = None,
    epsilons: Annotated[str, options.flag("Privacy", "One run for each. Their costs add up.")] = "1,2,4",
    components: Annotated[int | None, typer.Option(help="Compress to this many columns.", min=1)] = None,
    projection: Annotated[str | None, typer.Option(help="With --max-change: subspace, sign or auto.")] = None,
    truth: Annotated[Path | None, typer.Option(help="The true labels, one a line, to score against.")] = None,
    key: options.Key = None,
) -> None:
    """Private subspace, compression, Lasso and spectral step, once for each ε."""
    unit = clustered_unit(schema_file, max_norm, max_change)
    count = cluster_count(clusters)
    by_row = max_change is None
    if schema_file is None:
        options.refuse("needs --schema", missing=missing)
    budgets = sorted(set(numbers("--epsilons", epsilons)))
    delta = flags.delta
    seed = flags.seed
    if delta is None:
        raise ValueError("Pass --delta, well below one over the number of people, such as 1e-6.")
    for epsilon in budgets:
        check_budget(epsilon, delta)
    account = flags.settings(*budgets)["ledger"]
    models = [f"model-{epsilon:.15g}.npz" for epsilon in budgets]
    names = ["labels.csv", "coherence.png", *models]
    destination = prepare(flags.context, out, names, [matrix_file, schema_file, truth])

    declared: dict[str, Any] = {}
    if by_row:
        matrix, declared = read_rows(matrix_file, layout, schema_file, missing, person_column, key)
    else:
        matrix = read_matrix(matrix_file, layout, key=key)
    settings = {"n_components": components, "device": flags.device}
    if truth:
        reference = read_id_list(truth, "label", layout.encoding).codes
        n_rows = matrix.values.shape[0] if hasattr(matrix.values, "shape") else matrix.values.count_rows()
        if len(reference) != n_rows:
            raise ValueError(f"{truth} has {len(reference):,} labels for {n_rows:,} rows. Give one for each.")
    elif not schema_file:
        exact = nt.SubspaceClustering(None if count == "auto" else count, random_state=seed, **settings)
        reference = exact.fit(matrix.values).labels_

    # Runs that shared a seed would share their noise.
    seeds = [None] * len(budgets) if seed is None else np.random.SeedSequence(seed).spawn(len(budgets))
    settings |= {
        "unit": unit,
        "groups": matrix.groups,
        "delta": delta,
        "ledger": account,
        "projection": projection or ("auto" if by_row else "subspace"),
    }
    runs = {
        f"ε = {epsilon:.15g}": nt.private_cluster(
            matrix.values, count, epsilon=epsilon, seed=own, **settings, **declared
        )
        for epsilon, own in zip(budgets, seeds, strict=True)
    }
    labels = pd.DataFrame(
        {name: found.predict(matrix.values) if by_row else found.labels for name, found in runs.items()}
    )
    contents = {
        "labels.csv": labelled(labels.to_numpy(), "id", matrix.row_ids, labels.columns),
        "coherence.png": nt.plots.trace({name: result.trace for name, result in runs.items()}),
        **{name: with_column_names(found, matrix) for name, found in zip(models, runs.values(), strict=True)},
    }
    receipt = combined_receipt([result.receipt for result in runs.values()], same_people=True)
    total = receipt.epsilon
    cost = f"The {len(runs)} runs together cost ε = {math.ceil(total * 1000) / 1000:g} at δ = {delta:g}."
    cost = cost if seed is None else f"NOT PRIVATE: the runs were seeded. Without a seed: {cost}"
    limit = (
        f"Each id in {receipt.protected_column!r} is one person." if receipt.grouped else caveat(receipt.unit)
    )
    statement = f"{cost}\nProtects: {receipt.neighbours}. {limit}"
    guarantee = {"statement": statement, "epsilon": total, "delta": delta, "seeded": seed is not None}
    guarantee["runs"] = [result.receipt.to_dict() for result in runs.values()]
    destination.write(contents, guarantee, personal=["labels.csv"] if by_row else [])

    score = "accuracy" if truth else "agreement with non-private labels"
    if schema_file and not truth:
        score = "agreement with the last run"
        reference = labels.iloc[:, -1]
    rows: list[tuple] = [
        ("run", "clusters", "projection", "iterations", "peak coherence", "last coherence", f"{score}*")
    ]
    for name, result in runs.items():
        coherences = [record.coherence for record in result.trace] or [math.nan]
        right = f"{accuracy(reference, labels[name]):.1%}"
        projected = "none" if by_row else result.projection
        if by_row and result.axes.shape[1] < len(result.axes):
            projected = "subspace"
        found = len(result.sizes) if by_row else count
        rows.append((name, found, projected, len(result.trace), max(coherences), coherences[-1], right))
    print_rows(rows)
    print("* Not private. Nor is a choice of ε that is made by looking at it.\n")
    print(statement)
    if by_row:
        announce_personal(out / "labels.csv")
    announce_exact()


if __name__ == "__main__":
    run(app, "private_clustering.py", sys.argv[1:] or ["--help"])
