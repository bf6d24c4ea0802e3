"""``predict``, ``transform``, ``recommend``, ``similar`` and ``export`` use a saved result."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.console import (
    announce_personal,
    print_rows,
    print_text,
    say,
    tell_curator,
    without_unknown_ids_warning,
)
from npm_toolkit.cli.data_files import read_events, read_ratings
from npm_toolkit.cli.outputs import check_outputs, labelled
from npm_toolkit.reading.layout import Layout

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from npm_toolkit import Model
    from npm_toolkit.data.schema import Schema
    from npm_toolkit.reading.matrices import Matrix

_IDS = "ids with commas between, or a file of ids. May be repeated."
_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".parquet", ".xlsx", ".gz", ".zip")


@options.with_layout()
def predict(
    model_file: Annotated[Path, typer.Argument(metavar="MODEL", help="A saved model, clustering or PCA.")],
    pairs_file: Annotated[
        Path, typer.Argument(metavar="TABLE", help="Pairs of user and item, or else rows.")
    ],
    layout: Layout,
    history: options.History = None,
    min_rating: options.MinRating = None,
    json: options.Json = False,
    device: options.Device = None,
    key: options.Key = None,
) -> None:
    """Print each (user, item) pair's rating or score, or each row's cluster or coordinates, as CSV."""
    import npm_toolkit as nt
    from npm_toolkit.cli.write import print_table
    from npm_toolkit.reading.long import read_pairs

    saved = _applicable(model_file)
    if not isinstance(saved, nt.RatingModel | nt.RankingModel):
        if not hasattr(saved, "predict") and not hasattr(saved, "transform"):
            raise ValueError(
                f"{model_file} holds a {type(saved).__name__}, which does not apply to new rows. "
                "Use the model of pca, or of cluster with --schema, --max-norm or --model."
            )
        for_pairs = {"history": history, "min_rating": min_rating, "columns": layout.columns or None}
        options.refuse("is for a model from complete", **for_pairs)
        print_rows_through(saved, pairs_file, layout, key, device, json)
        return
    options.refuse("is for a matrix, not for pairs", key=key)
    # The pairs are always long, so flags for a wide history do not describe them.
    pairs = read_pairs(pairs_file, Layout(encoding=layout.encoding) if layout.wide else layout)
    model, _ = with_history(saved, history, layout, min_rating, device)
    table = predictions(model, pairs)
    report_unknown(table["unknown_user"].sum(), table["unknown_item"].sum(), len(table))
    announce_personal("predictions")
    print_table(table, json=json)


@options.with_layout(without=("wide", "columns", "skip_columns"))
def transform(
    model_file: Annotated[Path, typer.Argument(metavar="MODEL", help="The model.npz that `pca` wrote.")],
    table_file: Annotated[Path, typer.Argument(metavar="TABLE", help="Rows with the declared columns.")],
    layout: Layout,
    json: options.Json = False,
    device: options.Device = None,
    key: options.Key = None,
) -> None:
    """Print each row's coordinates under a saved PCA, as CSV. They are not private."""
    import npm_toolkit as nt

    result = _applicable(model_file)
    if not isinstance(result, nt.PrivatePCA):
        raise ValueError(f"{model_file} holds a {type(result).__name__}. Pass the model.npz that pca wrote.")
    print_rows_through(result, table_file, layout, key, device, json)


@options.with_layout()
def recommend(
    model_file: options.ModelFile,
    layout: Layout,
    user: Annotated[
        list[str] | None,
        typer.Option(
            help="May be repeated. By default, everyone in --history or else in the model.", metavar="ID"
        ),
    ] = None,
    history: options.History = None,
    min_rating: options.MinRating = None,
    top: options.Top = options.LIST_LENGTH,
    among: Annotated[
        list[str] | None, typer.Option(help=f"Only these items: {_IDS}", metavar="IDS|FILE")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(help=f"Never these items: {_IDS}", metavar="IDS|FILE")
    ] = None,
    repeats: options.Repeats = False,
    time: options.Time = None,
    time_format: options.TimeFormat = None,
    now: options.Now = None,
    half_life: options.HalfLife = None,
    json: options.Json = False,
    device: options.Device = None,
) -> None:
    """Print each user's best items, with scores, as CSV. Without --repeats, all are new to the user."""
    import numpy as np
    import pandas as pd

    import npm_toolkit as nt
    from npm_toolkit.cli.write import print_table
    from npm_toolkit.reading.table import to_id

    timing = checked_timing(repeats, history, time, time_format=time_format, now=now, half_life=half_life)
    model, folded_in = with_history(nt.load_model(model_file), history, layout, min_rating, device, **timing)
    everyone = model.user_ids if folded_in is None else folded_in
    users = pd.Index([to_id(text.strip()) for text in user] if user else everyone).unique()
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


def _items(flag: str, values: list[str], known: set[str], layout: Layout) -> list[str]:
    """Return the model's items that a flag lists. An item's own id wins over a file of that name."""
    from npm_toolkit.reading.long import read_id_list
    from npm_toolkit.reading.table import to_id

    ids: set[str] = set()
    for value in values:
        parts = {to_id(part.strip()) for part in value.split(",")}
        # A long list of ids is too long for a file's name, and Path.is_file would raise.
        is_file = os.path.isfile(value)  # noqa: PTH113
        if (whole := to_id(value.strip())) in known:
            ids.add(whole)
        elif is_file or (value.lower().endswith(_FILE_SUFFIXES) and not parts & known):
            ids.update(read_id_list(Path(value), "item", layout.encoding).categories)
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

    import npm_toolkit as nt
    from npm_toolkit.cli.write import print_table
    from npm_toolkit.reading.table import to_id

    model = nt.load_model(model_file)
    known = set(model.item_ids.astype(str))
    tables = []
    for wanted in dict.fromkeys(to_id(text.strip()) for text in item):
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
    import npm_toolkit as nt
    from npm_toolkit.cli.write import print_table, write_parquet, write_table

    if out and out.suffix.lower() not in (".csv", ".tsv", ".parquet"):
        raise ValueError(f"Cannot write {out}: name it .csv, .tsv or .parquet.")
    check_outputs([model_file], files=[out])
    model = nt.load_model(model_file)
    table = model.item_table().astype({"item": str})
    if out is None:
        print_table(table)
    elif out.suffix.lower() == ".parquet":
        write_parquet(table, out)
    else:
        write_table([table], out)
    say(model.receipt or "NOT PRIVATE: these vectors come from a model that was fitted without --epsilon.")


def checked_timing(repeats: bool, history: Path | None, time: str | None, **others: Any) -> dict[str, Any]:
    """Return the flags on the age of events for `with_history`. Refuse any that would do nothing."""
    if not repeats or history is None:
        options.refuse("needs --repeats and --history", time=time)
    if time is None:
        options.refuse("needs --time", **others)
    return {"time": time, **others}


def with_history(
    model: "Model",
    history: Path | None,
    layout: Layout,
    min_rating: float | None,
    device: str | None,
    time: str | None = None,
    **timing: Any,
) -> "tuple[Model, pd.Index | None]":
    """Return the model with the users of `history` folded in, and their ids."""
    import npm_toolkit as nt

    ranks = isinstance(model, nt.RankingModel)
    if history is None or not ranks:
        options.refuse("is for the --history of a model from --implicit", min_rating=min_rating, time=time)
    if history is None:
        if model.receipt:
            what = "events" if ranks else "ratings"
            say(f"Warning: A private model knows no users. Pass their own {what} with --history.")
        return model, None
    if isinstance(model, nt.RankingModel):
        file = read_events(history, layout, min_rating, time)
        rows = file.rows
        columns = tuple(name for name in rows if name != "time")
        model = model.fold_in(
            rows, columns=columns, min_rating=file.min_rating, time=rows.get("time"), device=device, **timing
        )
    else:
        rows = read_ratings(history, layout).ratings
        model = model.fold_in(rows, device=device)
    return model, rows["user"].cat.categories


def predictions(model: "Model", pairs: "pd.DataFrame") -> "pd.DataFrame":
    """Return `pairs` with a rating and its interval, or with a score, and flags for unknown ids."""
    import npm_toolkit as nt

    with without_unknown_ids_warning():
        if isinstance(model, nt.RatingModel):
            return pairs.join(model.predict_interval(pairs["user"], pairs["item"]))
        scored = pairs.assign(score=model.predict(pairs["user"], pairs["item"]))
        return flag_unknown(model, scored, cast(nt.RankingModel, model).personalized_user_ids)


def flag_unknown(model: "Model", pairs: "pd.DataFrame", user_ids: "np.ndarray") -> "pd.DataFrame":
    return pairs.assign(
        unknown_user=_unknown(pairs["user"], user_ids),
        unknown_item=_unknown(pairs["item"], model.item_ids),
    )


def _unknown(ids: "pd.Series", known: "np.ndarray") -> "np.ndarray":
    codes, distinct = ids.factorize()
    return ~distinct.astype(str).isin(known.astype(str))[codes]


def report_unknown(n_users: int, n_items: int, n_rows: int) -> None:
    for role, n in ("user", n_users), ("item", n_items):
        if n:
            tell_curator(f"{n:,} of {n_rows:,} rows have an unknown {role}.")


def describe(model: "Model") -> dict[str, Any]:
    return {**model.summary(), "receipt": model.receipt and model.receipt.to_dict()}


def print_model(model: "Model") -> None:
    import npm_toolkit as nt

    print_rows(
        (name.replace("_", " "), value) for name, value in model.summary().items() if value is not None
    )
    what = "events" if isinstance(model, nt.RankingModel) else "ratings"
    print_text(model.receipt or f"Not private: this model reveals its users' {what}.")


def _applicable(model_file: Path) -> Any:
    import npm_toolkit as nt

    saved = nt.load(model_file)
    # Naming the class would import torch, which a model of ratings does not need.
    if hasattr(saved, "regression"):
        raise ValueError(
            f"{model_file} holds a covariance, which has no components yet. "
            "Pass it to combine with -k and --out, and use the model.npz that this writes."
        )
    return saved


def print_rows_through(
    result: Any, path: Path, layout: Layout, key: str | None, device: str | None, json: bool
) -> None:
    """Print each row's coordinates under a PCA, or its cluster."""
    from npm_toolkit.cli.write import print_table

    is_estimator = hasattr(result, "set_params")
    is_pca = hasattr(result, "loadings")
    if is_estimator:
        result.set_params(device=device)
    rows = _read(result, path, layout, key)
    if is_pca:
        table = labelled(result.transform(rows.values), "id", rows.row_ids, result.loadings().columns)
    else:
        labels = result.predict(rows.values, **({} if is_estimator else {"device": device}))
        table = labelled(labels[:, None], "id", rows.row_ids, ["cluster"])
    announce_personal("the coordinates on standard output" if is_pca else "the labels on standard output")
    print_table(table, json=json)


def _read(result: Any, path: Path, layout: Layout, key: str | None) -> "Matrix":
    import pandas as pd
    import scipy.sparse

    from npm_toolkit.data.schema import Schema
    from npm_toolkit.reading.matrices import loaded, read_matrix
    from npm_toolkit.reading.sources import is_array

    schema = getattr(result, "schema_", None) or getattr(result, "schema", None) or Schema()
    names = schema.columns or list(getattr(result, "feature_names_in_", ()))
    is_table = schema.levels or schema.allows_missing or schema.unlisted_is_missing
    if schema.columns and (is_table or hasattr(result, "loadings")) and not is_array(path):
        return _read_declared(schema, path, layout)
    matrix = read_matrix(path, layout, key=key)
    if not names or scipy.sparse.issparse(matrix.values):
        return matrix
    if matrix.column_ids is None:
        if (width := matrix.values.shape[1]) != len(names):
            raise ValueError(f"{path} has {width:,} unnamed columns, and the model takes {len(names):,}.")
        return replace(matrix, values=pd.DataFrame(matrix.values, columns=names, copy=False))
    wanted = list(map(str, names))
    Schema(tuple(wanted)).check(list(matrix.column_ids))
    frame = loaded(matrix.values).set_axis(matrix.column_ids, axis=1)
    return replace(matrix, values=frame[wanted].set_axis(names, axis=1))


def _read_declared(schema: "Schema", path: Path, layout: Layout) -> "Matrix":
    from npm_toolkit.reading.declared import Schema as Declared
    from npm_toolkit.reading.declared import read_declared
    from npm_toolkit.reading.matrices import Matrix, loaded

    numeric = [str(name) for name in schema.numeric or ()]
    id_column = None if layout.id_column == "none" else layout.id_column
    declared = Declared(
        dict.fromkeys(numeric, (-math.inf, math.inf)),
        {str(name): list(levels) for name, levels in schema.levels.items()},
        missing="mean",
        person=id_column,
    )
    table = read_declared(path, replace(layout, id_column=None), declared)
    frame = loaded(table, texts=set(declared.names) - set(numeric))
    missing = frame[numeric].isna().any()
    if missing.any() and not schema.allows_missing:
        raise ValueError(
            f'{path} has missing values in "{missing.idxmax()}", and the model was fitted without '
            "--missing pairwise. Fill them in, or remove their rows."
        )
    values = frame[list(map(str, schema.columns))].set_axis(schema.columns, axis=1)
    return Matrix(values, list(frame[id_column]) if id_column else None)
