"""``predict``, ``transform``, ``recommend``, ``similar`` and ``export`` use a saved result."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import npm_toolkit as nt
from npm_toolkit import reading
from npm_toolkit.cli import options
from npm_toolkit.cli.console import (
    announce_personal,
    print_result,
    say,
    tell_curator,
    without_unknown_ids_warning,
)
from npm_toolkit.cli.data_files import Records, read_records
from npm_toolkit.cli.outputs import MODEL, check_outputs
from npm_toolkit.cli.write import print_table, write_table
from npm_toolkit.conventions import LIST_LENGTH
from npm_toolkit.storage.atomic import atomic_path

if TYPE_CHECKING:
    import pandas as pd

_IDS = "ids with commas between, or a file of ids. May be repeated."
_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".parquet", ".xlsx", ".gz", ".zip")


@options.with_flags(without=("repeats", "time", "time_format", "now", "half_life"))
def predict(
    model_file: Annotated[Path, typer.Argument(metavar="MODEL", help="A saved model, clustering or PCA.")],
    pairs_file: Annotated[
        Path, typer.Argument(metavar="TABLE", help="Pairs of user and item, or else rows.")
    ],
    layout: reading.Layout,
    past: options.History,
    json: options.Json = False,
    key: options.Key = None,
) -> None:
    """Print each (user, item) pair's rating or score, or each row's cluster or coordinates, as CSV."""
    saved = _applicable(model_file)
    if not isinstance(saved, nt.Model):
        if not hasattr(saved, "predict") and not hasattr(saved, "transform"):
            raise ValueError(
                f"{model_file} holds a {type(saved).__name__}, which does not apply to new rows. "
                "Use the model of pca, or of cluster with --schema, --max-norm or --model."
            )
        options.refuse(
            "is for a model from complete",
            history=past.history,
            min_rating=past.min_rating,
            columns=layout.columns,
        )
        from npm_toolkit.cli.new_rows import print_rows_through

        print_rows_through(saved, pairs_file, layout, key, past.device, json)
        return
    options.refuse("is for a matrix, not for pairs", key=key)
    # The pairs are always long, so flags for a wide history do not describe them.
    pairs = reading.read_pairs(
        pairs_file, reading.Layout(encoding=layout.encoding) if layout.wide else layout
    )
    model, _ = with_history(saved, past, layout)
    table = predictions(model, pairs)
    report_unknown(table)
    announce_personal("predictions")
    print_table(table, json=json)


@options.with_flags(without=("wide", "columns", "skip_columns"))
def transform(
    model_file: Annotated[Path, typer.Argument(metavar="MODEL", help="A folder from pca, or its model.npz.")],
    table_file: Annotated[Path, typer.Argument(metavar="TABLE", help="Rows with the declared columns.")],
    layout: reading.Layout,
    json: options.Json = False,
    device: options.Device = None,
    key: options.Key = None,
) -> None:
    """Print each row's coordinates under a saved PCA, as CSV. They are not private."""
    from npm_toolkit.cli.new_rows import print_rows_through

    result = _applicable(model_file)
    if not isinstance(result, nt.PrivatePCA):
        raise ValueError(f"{model_file} holds a {type(result).__name__}. Pass the model.npz that pca wrote.")
    print_rows_through(result, table_file, layout, key, device, json)


@options.with_flags()
def recommend(
    model_file: options.ModelFile,
    layout: reading.Layout,
    past: options.History,
    user: Annotated[
        list[str] | None,
        typer.Option(
            help="May be repeated. By default, everyone in --history or else in the model.", metavar="ID"
        ),
    ] = None,
    top: options.Top = LIST_LENGTH,
    among: Annotated[
        list[str] | None, typer.Option(help=f"Only these items: {_IDS}", metavar="IDS|FILE")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(help=f"Never these items: {_IDS}", metavar="IDS|FILE")
    ] = None,
    json: options.Json = False,
) -> None:
    """Print each user's best items, with scores, as CSV. Without --repeats, all are new to the user."""
    import numpy as np
    import pandas as pd

    repeats = past.repeats
    model, folded_in = with_history(nt.load_model(model_file), past, layout)
    everyone = model.user_ids if folded_in is None else folded_in
    users = pd.Index([reading.to_id(text) for text in user] if user else everyone).unique()
    if not len(users):
        raise ValueError("There is nobody to recommend for. Pass --history, or --user for a newcomer's list.")
    known = set(model._candidates(repeats).text)  # noqa: SLF001
    if not known:
        raise ValueError(f"{model_file} has no items to recommend. Fit it again with --items.")
    allowed = _items("--among", among, known, layout) if among else None
    if allowed == []:
        raise ValueError(
            f"{model_file} has none of the items of --among. `npm-toolkit export` lists its items."
        )
    barred = _items("--exclude", exclude, known, layout) if exclude else None
    with without_unknown_ids_warning():
        lists = model.recommend(
            users, top, among=allowed, exclude=barred or None, repeats=repeats, scores=True
        )
    items, scores = zip(*lists, strict=True)
    table = pd.DataFrame({"user": users.repeat(list(map(len, items))), "item": np.concatenate(items)})
    if table.empty:
        raise ValueError(
            "No item is left to recommend: each is already the user's, is ruled out by a flag, or does not "
            "stand above a private model's noise."
        )
    table["rank"] = table.groupby("user").cumcount() + 1
    if isinstance(model, nt.RankingModel):
        personal = model.user_ids if repeats else model.personalized_user_ids
        table = flag_unknown(model, table.assign(score=np.concatenate(scores)), personal)
    else:
        table = predictions(model, table)
    if n_unknown := table["user"][table["unknown_user"]].nunique():
        tell_curator(
            f"{n_unknown:,} of {len(users):,} users are unknown or have no item with factors, "
            "and get the popular items."
        )
    announce_personal("recommendations")
    print_table(table.drop(columns="unknown_item"), json=json)


def _items(flag: str, values: list[str], known: set[str], layout: reading.Layout) -> list[str]:
    """Return the model's items that a flag lists. An item's own id wins over a file of that name."""
    ids: set[str] = set()
    for value in values:
        parts = {reading.to_id(part) for part in value.split(",")}
        # A long list of ids is too long for a file's name, and Path.is_file would raise.
        is_file = os.path.isfile(value)  # noqa: PTH113
        if (whole := reading.to_id(value)) in known:
            ids.add(whole)
        elif is_file or (value.lower().endswith(_FILE_SUFFIXES) and not parts & known):
            ids.update(reading.read_id_list(Path(value), "item", layout.encoding).categories)
        else:
            ids |= parts
    if unknown := ids - known:
        tell_curator(f'{len(unknown):,} items of {flag} are not in the model, such as "{min(unknown)}".')
    return sorted(ids & known)


def similar(
    model_file: options.ModelFile,
    item: Annotated[list[str], typer.Option(help="May be repeated.", metavar="ID")],
    top: Annotated[int, typer.Option("--top", "-n", help="Neighbours of each item.", min=1)] = 10,
    json: options.Json = False,
) -> None:
    """Print the items most like a given one, as CSV."""
    import pandas as pd

    model = nt.load_model(model_file)
    known = set(model.item_ids.astype(str))
    tables = []
    for wanted in dict.fromkeys(reading.to_id(text) for text in item):
        if wanted not in known:
            raise ValueError(f'{model_file} has no item "{wanted}". `npm-toolkit export` lists its items.')
        ids, scores = model.similar_items(wanted, top, scores=True)
        ranks = range(1, len(ids) + 1)
        tables.append(
            pd.DataFrame({"item": wanted, "similar": ids.astype(str), "rank": ranks, "score": scores})
        )
    print_table(pd.concat(tables), json=json)


def export(
    model_file: options.ModelFile,
    out: Annotated[
        Path | None, typer.Option(help="Write a .csv, .tsv or .parquet file instead.", metavar="FILE")
    ] = None,
) -> None:
    """Print a model's item ids and vectors as CSV, for a serving system."""
    if out and out.suffix.lower() not in (".csv", ".tsv", ".parquet"):
        raise ValueError(f"Cannot write {out}: name it .csv, .tsv or .parquet.")
    check_outputs([model_file], files=[out])
    model = nt.load_model(model_file)
    table = model.item_table().astype({"item": str})
    if out is None:
        print_table(table)
    elif out.suffix.lower() == ".parquet":
        with atomic_path(out) as scratch:
            table.to_parquet(scratch, index=False)
    else:
        write_table([table], out)
    say(model.receipt or "NOT PRIVATE: these vectors come from a model that was fitted without --epsilon.")


def with_history(model: Any, past: options.History, layout: reading.Layout) -> "tuple[Any, pd.Index | None]":
    """Return the model with the users of --history folded in, and their ids."""
    ranks = isinstance(model, nt.RankingModel)
    if past.history is None or not ranks:
        reason = "is for the --history of a model from --implicit"
        options.refuse(reason, min_rating=past.min_rating, time=past.time)
    if past.history is None:
        if model.receipt:
            what = "events" if ranks else "ratings"
            say(f"Warning: A private model knows no users. Pass their own {what} with --history.")
        return model, None
    file = read_records(past.history, layout, ranks, past.min_rating, past.time)
    timing = {"time_format": past.time_format, "now": past.now, "half_life": past.half_life}
    return fold_in(model, file, past.device, **timing), file.rows["user"].cat.categories


def fold_in(model: Any, file: Records, device: str | None, **timing: Any) -> Any:
    if isinstance(model, nt.RatingModel):
        return model.fold_in(file.rows, device=device)
    columns = tuple(name for name in file.rows if name != "time")
    time = file.rows.get("time")
    return model.fold_in(
        file.rows, columns=columns, min_rating=file.min_rating, time=time, device=device, **timing
    )


def predictions(model: Any, pairs: "pd.DataFrame") -> "pd.DataFrame":
    """Return `pairs` with a rating and its interval, or with a score, and flags for unknown ids."""
    with without_unknown_ids_warning():
        if isinstance(model, nt.RatingModel):
            return pairs.join(model.predict_interval(pairs["user"], pairs["item"]))
        scored = pairs.assign(score=model.predict(pairs["user"], pairs["item"]))
        return flag_unknown(model, scored, model.personalized_user_ids)


def flag_unknown(model: "nt.Model", pairs: "pd.DataFrame", user_ids: Any) -> "pd.DataFrame":
    return pairs.assign(
        unknown_user=_unknown(pairs["user"], user_ids),
        unknown_item=_unknown(pairs["item"], model.item_ids),
    )


def _unknown(ids: "pd.Series", known: Any) -> Any:
    codes, distinct = ids.factorize()
    return ~distinct.astype(str).isin(known.astype(str))[codes]


def report_unknown(flagged: "pd.DataFrame") -> None:
    for role in "user", "item":
        if n := flagged[f"unknown_{role}"].sum():
            tell_curator(f"{n:,} of {len(flagged):,} rows have an unknown {role}.")


def print_model(model: "nt.Model", json: bool, **more: Any) -> None:
    """Print a model's summary and its receipt. JSON has the keys of `more` too."""
    summary = model.summary()
    what = "events" if isinstance(model, nt.RankingModel) else "ratings"
    print_result(
        json,
        {**summary, "receipt": model.receipt and model.receipt.to_dict(), **more},
        ((name.replace("_", " "), value) for name, value in summary.items() if value is not None),
        model.receipt or f"Not private: this model reveals its users' {what}.",
    )


def _applicable(path: Path) -> Any:
    """Load a saved result, or the one in a release's folder."""
    if path.is_dir() and not (path / MODEL).is_file():
        raise ValueError(f"{path} is a folder with no {MODEL}. Pass a saved file, or the --out of a release.")
    saved = nt.load(path / MODEL if path.is_dir() else path)
    # Naming the class would import torch, which a model of ratings does not need.
    if hasattr(saved, "regression"):
        raise ValueError(
            f"{path} holds a covariance, which has no components yet. "
            "Pass it to combine with -k and --out, and use the model.npz that this writes."
        )
    return saved
