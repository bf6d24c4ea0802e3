"""The one file for every result: NumPy arrays and a JSON header in one .npz. See docs/model-files.md."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import scipy.sparse

import npm_toolkit
from npm_toolkit.data.matrix.sparse_checks import checked_sparse
from npm_toolkit.data.ratings.ids import Ids
from npm_toolkit.data.schema import Schema
from npm_toolkit.linalg.trace import Trace
from npm_toolkit.pickling import Pickled, plain_schema, plain_trace, read_trace
from npm_toolkit.storage.atomic import atomic_path
from npm_toolkit.storage.folder import kept_on_failure
from npm_toolkit.storage.packed import check_unpacked_size, declared_shapes
from npm_toolkit.storage.public_receipt import Receipt
from npm_toolkit.tensors import is_tensor, to_numpy
from npm_toolkit.types import PathLike

FORMAT = "npm-toolkit model"
VERSION = 4
# The public class of each kind. It is imported only when a file holds it.
_MODELS = {"rating model": "RatingModel", "ranking model": "RankingModel"}
_CLASSES = _MODELS | {
    "svd": "SVDResult",
    "pca": "PrivatePCA",
    "covariance": "PrivateCovariance",
    "clustering": "SubspaceClustering",
    "communities": "PrivateCommunities",
    "labels": "PrivateLabels",
    "landmarks": "PrivateLandmarks",
    "subspaces": "PrivateSubspaces",
}
# These arguments of an estimator belong to one run on one machine. A seed would also give the noise away.
_NOT_SAVED = ("ledger", "random_state", "device", "progress")
_CONVERTERS: dict[str, Callable[[Any], Any]] = {"tuple": tuple, "mapping": dict, "float": float}


@dataclass(frozen=True)
class Archive:
    """A file's contents. Nothing in it is trusted, so each array is checked as it is taken."""

    header: dict[str, Any]
    arrays: dict[str, Any]

    @classmethod
    def of(
        cls,
        kind: str,
        header: Mapping[str, Any],
        arrays: Mapping[str, Any],
        trace: Trace,
        receipt: Receipt | None,
    ) -> Self:
        """Add what every header has. `arrays` may be tensors, and any that is None is left out."""
        start = {"format": FORMAT, "version": VERSION, "kind": kind}
        end = {"trace": plain_trace(trace), "receipt": receipt and receipt.to_dict()}
        present = {
            name: np.require(to_numpy(each), None, "C") for name, each in arrays.items() if each is not None
        }
        return cls({**start, **header, **end}, present)

    @property
    def trace(self) -> Trace:
        return read_trace(self.header["trace"])

    @property
    def receipt(self) -> Receipt | None:
        return None if self.header["receipt"] is None else Receipt.from_dict(self.header["receipt"])

    def array(self, name: str, *shape: int | None) -> np.ndarray:
        """Return a finite array of this shape, where None stands for any length."""
        array: np.ndarray = self.arrays[name]
        fits = array.ndim == len(shape) and all(
            a in (None, b) for a, b in zip(shape, array.shape, strict=True)
        )
        if not (fits and array.dtype.kind in "iuf" and np.isfinite(array).all()):
            raise ValueError(f"{name} is not a finite array of shape {shape}")
        return array

    def pattern(self, name: str, *shape: int) -> scipy.sparse.csr_array:
        """Return the cells that `name`_offsets and `name`_items mark, as compressed sparse rows."""
        columns = self.array(f"{name}_items", None)
        offsets = self.array(f"{name}_offsets", shape[0] + 1)
        matrix = scipy.sparse.csr_array((np.ones(len(columns), dtype=bool), columns, offsets), shape=shape)
        return checked_sparse(matrix)

    def write(self, path: PathLike) -> None:
        header = np.frombuffer(json.dumps(self.header).encode(), dtype=np.uint8)
        with atomic_path(path) as scratch, scratch.open("wb") as file:
            np.savez(file, header=header, **self.arrays)


class Saved(Pickled):
    """Gives a result `save`. Unless it overrides `_to_archive`, it is a dataclass and its fields are stored.

    In `_SHAPES` each axis of each array has a letter, and like letters agree. A final "?" allows None.
    """

    _KIND: ClassVar[str]
    _SHAPES: ClassVar[dict[str, str]]

    def save(self, path: PathLike) -> None:
        """Write this to a file, for `load`. An estimator's ledger, seed and device are left out.

        Parameters
        ----------
        path : str or path
            An existing file is replaced whole or not at all. If that fails, a private result is kept in
            another folder, which the error names.
        """
        archive = self._to_archive()
        rescue = [lambda folder: archive.write(folder / "model.npz")] if archive.header["receipt"] else []
        with kept_on_failure(Path(path), rescue):
            archive.write(path)

    def _to_archive(self) -> Archive:
        values = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
        return self._with_fields(values, values.pop("trace"), values.pop("receipt"))

    @classmethod
    def _from_archive(cls, archive: Archive) -> Self:
        if archive.receipt is None:
            raise ValueError("it has no receipt")
        return cls(**cls._fields(archive) | {"trace": archive.trace, "receipt": archive.receipt})

    def _with_fields(self, values: Mapping[str, Any], trace: Trace, receipt: Receipt | None) -> Archive:
        arrays: dict[str, Any] = {}
        packed = {name: _packed(value, name, arrays) for name, value in values.items()}
        return Archive.of(self._KIND, {"fields": packed}, arrays, trace, receipt)

    @classmethod
    def _fields(cls, archive: Archive) -> dict[str, Any]:
        values = {name: _unpacked(value, archive) for name, value in archive.header["fields"].items()}
        sizes: dict[str, int] = {}
        for name, letters in cls._SHAPES.items():
            if values.get(name) is not None or not letters.endswith("?"):
                axes = zip(letters.rstrip("?"), values[name].shape, strict=True)
                if any(sizes.setdefault(letter, size) != size for letter, size in axes):
                    raise ValueError(f"the shape of {name} does not fit the others")
        return values


class SavedEstimator(Saved):
    """Stores a scikit-learn estimator's arguments, its fitted attributes and those that `_HIDDEN` names."""

    _HIDDEN: ClassVar[tuple[str, ...]] = ()

    def _to_archive(self) -> Archive:
        # Imported here, so that a saved model opens without scikit-learn.
        from sklearn.utils.validation import check_is_fitted

        check_is_fitted(self)
        values = {name: value for name, value in vars(self).items() if self._is_state(name)}
        values["settings"] = self._settings()
        return self._with_fields(values, values.pop("trace_"), values.pop("receipt_", None))

    @classmethod
    def _from_archive(cls, archive: Archive) -> Self:
        fitted: dict[str, Any] = cls._fields(archive) | {"trace_": archive.trace}
        estimator = cls(**fitted.pop("settings"))
        if not all(map(cls._is_state, fitted)):
            raise ValueError("it has a field of another kind")
        if "feature_names_in_" in fitted:
            fitted["feature_names_in_"] = np.array(fitted["feature_names_in_"], dtype=object)
        if archive.receipt:
            fitted["receipt_"] = archive.receipt
        # As for a pickle, so that an estimator can add what an earlier release did not store.
        estimator.__setstate__(vars(estimator) | fitted)
        return estimator

    def _settings(self) -> dict[str, Any]:
        arguments = self.get_params(deep=False)  # type: ignore[attr-defined]
        return {name: value for name, value in arguments.items() if name not in _NOT_SAVED}

    @classmethod
    def _is_state(cls, name: str) -> bool:
        return (name.endswith("_") and not name.startswith("_")) or name in cls._HIDDEN


def load(path: PathLike) -> Any:
    """Read any result that `save` wrote. No code from the file runs.

    Parameters
    ----------
    path : str or path

    Returns
    -------
    result
        An SVD, a PCA, a clustering or a model, of the class that was saved. Its arrays are NumPy.

    Raises
    ------
    ValueError
        If the file is damaged, is none of ours, or has a newer format.
    """
    return _read(path, _CLASSES)


def load_model(path: PathLike) -> Any:
    """Read a model that `save` wrote, and refuse any other result. No code from the file runs.

    Parameters
    ----------
    path : str or path

    Returns
    -------
    RatingModel or RankingModel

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
    return _read(path, _MODELS)


def _read(path: PathLike, classes: Mapping[str, str]) -> Any:
    with Path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
                check_unpacked_size(path, stored.zip)
                declared_shapes(stored.zip)
                header = json.loads(stored["header"].tobytes())
                if header["format"] != FORMAT or header["version"] < 1:
                    raise ValueError("its header is of another kind")
                # Version 1 held rating models only, and did not say so.
                kind = str(header.get("kind", "rating model"))
                if header["version"] <= VERSION and kind in classes:
                    return getattr(npm_toolkit, classes[kind])._from_archive(Archive(header, dict(stored)))  # noqa: SLF001
        except MemoryError:
            raise
        except Exception as error:  # The zip, NumPy and JSON readers each have errors of their own.
            raise ValueError(
                f"{path} is damaged or is not an npm-toolkit model ({error}). Restore it, or fit it again."
            ) from error
    if header["version"] <= VERSION:
        raise ValueError(f"{path} holds a result of the kind {kind!r}, and this takes: {', '.join(classes)}.")
    raise ValueError(
        f"{path} has format version {header['version']}, and this npm-toolkit reads up to version {VERSION}. "
        "Upgrade npm-toolkit."
    )


def _packed(value: Any, name: str, arrays: dict[str, Any]) -> Any:
    """Return plain data for JSON, in which an object has one key that says what it stands for."""
    if value is None or isinstance(value, str | bool | np.bool_):
        return value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        # JSON has no infinity, which an open bound may be.
        return float(value) if math.isfinite(value) else {"float": str(float(value))}
    numeric = isinstance(value, np.ndarray) and value.dtype.kind in "iuf"
    if is_tensor(value) or (numeric and np.isfinite(value).all()):
        arrays[name] = value
        return {"array": name}
    if scipy.sparse.issparse(value):
        cells = scipy.sparse.csr_array(value)
        arrays |= {
            f"{name}_values": cells.data,
            f"{name}_items": cells.indices,
            f"{name}_offsets": cells.indptr,
        }
        return {"sparse": [name, *cells.shape]}
    if isinstance(value, Schema):
        return {"schema": _packed(plain_schema(value), name, arrays)}
    if isinstance(value, Mapping | pd.Series):
        return {"mapping": _packed([list(pair) for pair in value.items()], name, arrays)}
    if pd.api.types.is_list_like(value):
        parts = [_packed(part, f"{name}.{at}", arrays) for at, part in enumerate(value)]
        return {"tuple": parts} if isinstance(value, tuple) else parts
    raise TypeError(f"Cannot save {value!r}, in {name.split('.')[0]}. Use text or numbers as labels.")


def _unpacked(value: Any, archive: Archive) -> Any:
    if isinstance(value, list):
        return [_unpacked(part, archive) for part in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "array":
        return archive.array(content, *[None] * archive.arrays[content].ndim)
    if kind == "sparse":
        cells = archive.pattern(*content)
        values = archive.array(f"{content[0]}_values", cells.nnz)
        return scipy.sparse.csr_array((values, cells.indices, cells.indptr), shape=cells.shape)
    parts = _unpacked(content, archive)
    return Schema(*parts) if kind == "schema" else _CONVERTERS[kind](parts)


def plain_ids(ids: Ids) -> dict[str, Any]:
    return {"text": ids.text.tolist(), "integer": ids.integer}


def read_ids(stored: dict[str, Any]) -> Ids:
    """Rebuild and check what `plain_ids` gave."""
    ids = Ids.from_text(**stored)
    if not ids.text.is_unique or ids.text.hasnans:
        raise ValueError("it repeats an id")
    ids.to_numpy()  # It raises if an id that is marked as an integer is none.
    return ids
