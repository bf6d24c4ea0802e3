"""Run a case once, and keep everything that it gives away."""

import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from torch import Tensor

from npm_toolkit.audit.cases import Case
from npm_toolkit.audit.tape import Draw, Tape
from npm_toolkit.notices import NotRatingsWarning, UnmatchedLevelWarning
from npm_toolkit.storage.public_receipt import Receipt


@dataclass(frozen=True)
class Run:
    result: Any
    warned: list[str]
    draws: list[Draw]

    @property
    def receipt(self) -> Receipt:
        return getattr(self.result, "receipt_", None) or self.result.receipt

    @cached_property
    def published(self) -> dict[str, np.ndarray]:
        """Every value in the result, hidden attributes included, in its saved file and in the warnings."""
        return dict(
            _leaves("", {"result": self.result, "file": _saved(self.result), "warnings": self.warned})
        )


def run(case: Case, data: Any, seed: int, replay: Sequence[Draw] = ()) -> Run:
    tape = Tape(seed, replay)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for for_curator in NotRatingsWarning, UnmatchedLevelWarning:
            warnings.simplefilter("ignore", for_curator)
        result = case.function(data, epsilon=case.epsilon, delta=case.delta, seed=tape)
    # Other packages' warnings may come once in a process, whatever the data.
    ours = [
        str(warning.message) for warning in caught if warning.category.__module__.startswith("npm_toolkit")
    ]
    return Run(result, ours, tape.draws)


def run_and_replay(case: Case, data: Any, neighbour: Any, seed: int) -> tuple[Run, Run]:
    """The seed gives both runs the same public randomness."""
    recorded = run(case, data, seed)
    return recorded, run(case, neighbour, seed, recorded.draws)


def _saved(result: Any) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.npz")
        result.save(path)
        with np.load(path) as archive:
            return dict(archive)


def _leaves(path: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each number, string and array within `value`, by the way to it."""
    if isinstance(value, Tape):  # An estimator keeps its arguments.
        return
    if isinstance(value, Tensor):
        # A view keeps all of its storage alive, and a pickle would carry it.
        value = value.new_empty(0).set_(value.untyped_storage()).cpu().numpy()
    if isinstance(value, pa.Array):
        value = value.to_pylist()
    if isinstance(value, pd.Index | np.ndarray) and np.asarray(value).dtype == object:
        value = value.tolist()
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    elif hasattr(value, "__dict__") and not callable(value) and not isinstance(value, pd.Index):
        value = vars(value)
    if isinstance(value, dict):
        for name, part in value.items():
            yield from _leaves(f"{path}.{name}".lstrip("."), part)
    else:
        yield path, np.asarray(value if isinstance(value, np.ndarray | pd.Index | float) else repr(value))
