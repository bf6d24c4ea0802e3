"""Run a function over the parts of a data set: on threads, or on a Dask cluster. Every sum is added here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

# Workers add their results in groups of this size, so that the driver receives a single sum.
_FAN_IN = 8
# No running total takes more terms than this, so that rounding grows with the logarithm of their number.
CHAIN = 32
LEVELS = 8


@dataclass(frozen=True)
class Executor:
    """Runs functions over one or more parts. A function may run twice, so it must draw no noise.

    If `distributed`, the parts are Dask's delayed objects, and the active client runs them if there is one.
    If `loaded_in_turn`, each of `parts` is a function that loads several, for one pass.
    """

    parts: Sequence[Any]
    device: torch.device
    distributed: bool = False
    loaded_in_turn: bool = False

    def sum(self, function: Callable[[Any], Result]) -> Result:
        """Add up `function` of each part, in a fixed order."""
        if not self.distributed:
            return add_up(self._on_threads(function))
        import dask

        terms = self._delayed(function)
        while len(terms) > 1:
            groups = (terms[start : start + _FAN_IN] for start in range(0, len(terms), _FAN_IN))
            terms = [dask.delayed(add_up, pure=False)(group) for group in groups]
        return terms[0].compute()

    def collect(self, function: Callable[[Any], Result]) -> list[Result]:
        """Return `function` of each part."""
        if not self.distributed:
            return list(self._on_threads(function))
        import dask

        return list(dask.compute(*self._delayed(function)))

    def map(self, function: Callable[[Any], Any]) -> "Executor":
        """Return the parts that `function` makes of these, computed once and kept where they are."""
        if not self.distributed:
            return Executor(self.collect(function), self.device)
        import dask

        return replace(self, parts=dask.persist(*self._delayed(function)))

    def _on_threads(self, function: Callable[[Any], Result]) -> Iterator[Result]:
        for load in self.parts if self.loaded_in_turn else [lambda: self.parts]:
            yield from map_on_threads(function, load(), self.device)

    def _delayed(self, function: Callable[[Any], Any]) -> list[Any]:
        import dask

        # Wrapping the function in its own task sends it, with any iterate that it holds, once to each worker.
        shipped = dask.delayed(tuple, pure=False)((function,))
        return [dask.delayed(_call, pure=False)(shipped, part) for part in self.parts]


def is_dask(data: Any) -> bool:
    """Say whether `data` is a Dask collection, without importing Dask."""
    return hasattr(data, "__dask_graph__")


def add_up(terms: Iterable[Result]) -> Result:
    """Return the sum of at least one term. Each `CHAIN` of terms becomes one term of the next level."""
    for _ in range(LEVELS):
        terms = _chain_totals(iter(terms))
    (total,) = terms
    return total


def _chain_totals(terms: Iterator[Any]) -> Iterator[Any]:
    for total in terms:
        # The first term may share memory with the input, so it is not added to in place.
        for term in islice(terms, 1):
            total = total + term
        for term in islice(terms, CHAIN - 2):
            total += term
        yield total


def _call(shipped: tuple[Callable[[Any], Result]], part: Any) -> Result:
    return shipped[0](part)


def map_on_threads(
    function: Callable[[Item], Result], items: Sequence[Item], device: torch.device
) -> Iterator[Result]:
    """Yield `function` of each item in order, on as many threads as torch may use.

    Each thread runs torch single-threaded: on cache-sized blocks that beats threading inside every call.
    A GPU is parallel already, and takes the items in turn.
    """
    n_threads = torch.get_num_threads()
    if device.type != "cpu" or min(n_threads, len(items)) < 2:
        # NumPy's idle threads would compete with torch's.
        with _blas().limit(limits=1):
            yield from map(function, items)
        return
    try:
        # The caller runs torch between results, and its idle threads would compete with the workers.
        torch.set_num_threads(1)
        with _blas().limit(limits=1), ThreadPoolExecutor(n_threads, initializer=_use_one_thread) as pool:
            yield from pool.map(function, items)
    finally:
        torch.set_num_threads(n_threads)


@cache
def _blas() -> ThreadpoolController:
    """Find NumPy's BLAS, which has threads of its own."""
    return ThreadpoolController().select(internal_api="openblas")


def _use_one_thread() -> None:
    torch.get_num_threads()  # A thread's first torch call resets its count, so make that call first.
    torch.set_num_threads(1)
