"""From protected data to its singular vectors: the one choice of mechanism, for SVD, PCA and clustering."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from npm_toolkit.data.checks import check_choice, check_count
from npm_toolkit.privacy.edges import ProtectedEdges
from npm_toolkit.privacy.entries import ProtectedCells
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.svd import by_edge, by_entry, by_response, by_row
from npm_toolkit.svd.solution import Request, Solution

_MECHANISMS: dict[type, dict[str, Callable[[Any, Request], Solution]]] = {
    ProtectedRows: {
        "power": by_row.power,
        "covariance": by_row.covariance,
        "exponential": by_row.exponential,
    },
    ProtectedCells: {"power": by_entry.power},
    ProtectedEdges: {"power": by_edge.power, by_edge.RESPONSE: by_response.decompose},
}


def solve(data: ProtectedRows | ProtectedCells, request: Request) -> Solution:
    """Spend what remains of the budget of `data` on its leading singular vectors."""
    request = resolve(data, request)
    if isinstance(data, ProtectedEdges) and request.method == "auto":
        return by_edge.power(data, request)
    return _MECHANISMS[type(data)][request.method](data, request)


def resolve(data: ProtectedRows | ProtectedCells, request: Request) -> Request:
    """Check that the request can run, and replace "auto" by a method. This reads public values only.

    A caller that makes other releases before `solve` calls this first, so that a refusal costs no budget.
    For a graph whose released degrees are to decide, "auto" stays.
    """
    method = request.method
    check_choice(f"With {type(data.unit).__name__}, method", method, ("auto", *_MECHANISMS[type(data)]))
    if request.iterations is not None:
        check_choice("With iterations, method", method, ("auto", "power"))
        request = replace(request, iterations=check_count("iterations", request.iterations))
        method = "power"
    if isinstance(data, ProtectedRows):
        method = by_row.choose(method, data, request.k)
    elif isinstance(data, ProtectedEdges):
        method = by_edge.choose(method, data, request)
    else:
        method = "power"
    return replace(request, method=method)
