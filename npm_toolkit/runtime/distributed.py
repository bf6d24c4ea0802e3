"""Run a function over parts that live on a Dask cluster, using the active client if there is one."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeVar

Result = TypeVar("Result")

# Workers add their results in groups of this size, so that the driver receives a single sum.
_FAN_IN = 8


def is_dask(data: Any) -> bool:
    """Say whether `data` is a Dask collection, without importing Dask."""
    return hasattr(data, "__dask_graph__")


def sum_over(parts: Sequence[Any], function: Callable[[Any], Result]) -> Result:
    """Add up `function` of each delayed part, in a fixed order."""
    import dask

    terms = _apply(parts, function)
    while len(terms) > 1:
        groups = (terms[start : start + _FAN_IN] for start in range(0, len(terms), _FAN_IN))
        terms = [dask.delayed(reduce, pure=False)(operator.add, group) for group in groups]
    return terms[0].compute()


def collect(parts: Sequence[Any], function: Callable[[Any], Result]) -> list[Result]:
    """Return `function` of each delayed part."""
    import dask

    return list(dask.compute(*_apply(parts, function)))


def _apply(parts: Sequence[Any], function: Callable[[Any], Any]) -> list[Any]:
    import dask

    # As a task of its own, the function and the iterate in it travel once to each worker, not once per part.
    shipped = dask.delayed(tuple, pure=False)((function,))
    return [dask.delayed(_call, pure=False)(shipped, part) for part in parts]


def _call(shipped: tuple[Callable[[Any], Result]], part: Any) -> Result:
    return shipped[0](part)
