"""Open any saved result. Each kind is imported only when a file holds it."""

from importlib import import_module
from typing import Any

from npm_toolkit.releases.archive import Archive, read_archive
from npm_toolkit.runtime.types import PathLike

_MODELS = {
    "rating model": "completion.model.rating_model.read_rating_model",
    "ranking model": "completion.ranking.model.read_ranking_model",
}


def load_model(path: PathLike) -> Any:
    """Read a `RatingModel` or a `RankingModel` that `save` wrote. Loading runs no code from the file.

    Raises
    ------
    ValueError
        If the file is damaged, is not a model, or has a newer format.

    Examples
    --------
    >>> import pathlib, tempfile, npm_toolkit as nt
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model.npz")
    ...     nt.complete((["ann", "bo"], ["007", "007"], [4, 5])).save(path)
    ...     nt.load_model(path).item_ids
    array(['007'], dtype=object)
    """
    return read_archive(path, dict.fromkeys(_MODELS, _built))


def _built(archive: Archive) -> Any:
    home, _, name = _MODELS[archive.kind].rpartition(".")
    return getattr(import_module(f"npm_toolkit.{home}"), name)(archive)
