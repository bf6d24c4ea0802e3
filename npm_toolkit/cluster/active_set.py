"""The compiled kernels of the Lasso: pick candidate atoms, and solve on them exactly.

The solver is a dual active-set method in the manner of Goldfarb and Idnani. It keeps a Cholesky factor of
the active atoms' Gram matrix, and every active atom's correlation with the residual at exactly ±penalty.
"""

import numpy as np

from npm_toolkit.data.compiling import kernel
from npm_toolkit.data.limits import RANK_TOLERANCE

# An atom enters only if its correlation exceeds the penalty by this fraction, plus rounding error.
_RELATIVE_SLACK = 1e-7
# Exact arithmetic cannot cycle; this bound on the steps per candidate stops rounding from doing so.
_STEPS_PER_CANDIDATE = 20

_kernel = kernel("the Lasso solver", fastmath={"contract", "reassoc", "nsz"}, error_model="numpy")


@_kernel
def strongest_in_lanes(scores: np.ndarray, depth: np.ndarray) -> None:
    """Set ``depth[i, lane]`` to the j with the largest ``|scores[i, j, lane]|``, the first of equals."""
    n_lanes = scores.shape[2]
    best = np.empty(n_lanes, scores.dtype)
    for i in range(scores.shape[0]):
        found = depth[i]
        best[:] = 0
        found[:] = 0
        for j in range(scores.shape[1]):
            row = scores[i, j]
            for lane in range(n_lanes):
                score = abs(row[lane])
                previous = best[lane]
                found[lane] = np.int32(j) if score > previous else found[lane]
                best[lane] = score if score > previous else previous


@_kernel
def solve_on_candidates(
    table: np.ndarray,
    is_gram: bool,
    targets: np.ndarray,
    penalties: np.ndarray,
    ridge: float,
    atoms: np.ndarray,
    weights: np.ndarray,
    improved: np.ndarray,
) -> None:
    """Minimize ½‖x − cA‖² + penalty·‖c‖₁ + ½·ridge·penalty·‖c‖² for each target x, over its atoms A.

    ``table`` holds the points, or their Gram matrix. Row i of ``atoms`` lists the candidates of point
    ``targets[i]``, with -1 for none. Row i of ``weights`` holds the solution on fewer candidates, or zeros.
    Both are overwritten: the new support first, then -1 and zeros. ``improved[i]`` says if it changed.
    """
    width = atoms.shape[1]
    n_features = 0 if is_gram else table.shape[1]
    coordinates = np.empty((n_features, width))
    columns = np.empty((width, width))
    factor = np.empty((width, width))
    candidates = np.empty(width, np.int64)
    active = np.empty(width, np.int64)
    products = np.empty(width)
    correlations = np.empty(width)
    code = np.empty(width)
    direction = np.empty(width)

    for i in range(len(targets)):
        m = k = 0
        for slot in range(width):
            if atoms[i, slot] >= 0:
                candidates[m] = atoms[i, slot]
                for feature in range(n_features):
                    coordinates[feature, m] = table[candidates[m], feature]
                if weights[i, slot] != 0:
                    active[k] = m
                    code[k] = weights[i, slot]
                    k += 1
                m += 1
        _inner_products(table[targets[i]], coordinates, candidates, m, products)
        for a in range(k):
            _inner_products(table[candidates[active[a]]], coordinates, candidates, m, columns[active[a]])
            columns[active[a], active[a]] += ridge * penalties[i]
            outside = _forward_solve(factor, columns[active[a]], active, a, factor[a])
            factor[a, a] = np.sqrt(max(outside, RANK_TOLERANCE * columns[active[a], active[a]]))

        improved[i] = False
        for _ in range(_STEPS_PER_CANDIDATE * m):
            new = _most_correlated(products, columns, active, code, k, m, correlations)
            excess = abs(correlations[new]) - penalties[i]
            if excess <= _RELATIVE_SLACK * penalties[i] + RANK_TOLERANCE * abs(products[new]):
                break
            improved[i] = True
            _inner_products(table[candidates[new]], coordinates, candidates, m, columns[new])
            columns[new, new] += ridge * penalties[i]
            sign = 1.0 if correlations[new] > 0 else -1.0
            k = _enter(factor, columns[new], active, code, k, new, sign, excess, direction)

        for slot in range(width):
            atoms[i, slot] = candidates[active[slot]] if slot < k else -1
            weights[i, slot] = code[slot] if slot < k else 0.0


@_kernel
def _inner_products(
    row: np.ndarray, coordinates: np.ndarray, candidates: np.ndarray, m: int, out: np.ndarray
) -> None:
    """Write a point's inner products with the candidates. With no coordinates, its row holds them all."""
    if len(coordinates) == 0:
        for j in range(m):
            out[j] = row[candidates[j]]
        return
    out[:m] = 0.0
    for feature in range(len(coordinates)):
        value = row[feature]
        for j in range(m):
            out[j] += value * coordinates[feature, j]


@_kernel
def _most_correlated(
    products: np.ndarray,
    columns: np.ndarray,
    active: np.ndarray,
    code: np.ndarray,
    k: int,
    m: int,
    correlations: np.ndarray,
) -> int:
    """Write the inactive candidates' correlations with the residual, and return the strongest one."""
    for j in range(m):
        correlations[j] = products[j]
    for a in range(k):
        weight = code[a]
        column = columns[active[a]]
        for j in range(m):
            correlations[j] -= weight * column[j]
    for a in range(k):
        correlations[active[a]] = 0.0
    strongest = 0
    best = 0.0
    for j in range(m):
        if abs(correlations[j]) > best:
            strongest = j
            best = abs(correlations[j])
    return strongest


@_kernel
def _forward_solve(
    factor: np.ndarray, column: np.ndarray, active: np.ndarray, k: int, out: np.ndarray
) -> float:
    """Solve L·out = column[active[:k]]; return the squared norm of atom active[k] outside their span."""
    outside = column[active[k]]
    for a in range(k):
        total = column[active[a]]
        for b in range(a):
            total -= factor[a, b] * out[b]
        out[a] = total / factor[a, a]
        outside -= out[a] * out[a]
    return outside


@_kernel
def _enter(
    factor: np.ndarray,
    column: np.ndarray,
    active: np.ndarray,
    code: np.ndarray,
    k: int,
    new: int,
    sign: float,
    excess: float,
    direction: np.ndarray,
) -> int:
    """Grow the new atom's weight until its excess correlation is gone; return the new support size.

    The active weights move so as to keep their own correlations. One that reaches zero leaves.
    """
    weight = 0.0
    while True:
        active[k] = new
        outside = max(_forward_solve(factor, column, active, k, factor[k]), RANK_TOLERANCE * column[new])
        for a in range(k):
            direction[a] = sign * factor[k, a]
        for a in range(k - 1, -1, -1):
            value = direction[a] = direction[a] / factor[a, a]
            for b in range(a):
                direction[b] -= value * factor[a, b]

        step = excess / outside
        leaving = -1
        for a in range(k):
            if code[a] * direction[a] > 0 and abs(code[a]) < step * abs(direction[a]):
                step = code[a] / direction[a]
                leaving = a
        for a in range(k):
            code[a] -= step * direction[a]
        weight += sign * step
        excess -= step * outside

        if leaving < 0:
            factor[k, k] = np.sqrt(outside)
            code[k] = weight
            return k + 1
        k -= 1
        for a in range(leaving, k):
            active[a] = active[a + 1]
            code[a] = code[a + 1]
        _delete_row(factor, leaving, k)


@_kernel
def _delete_row(factor: np.ndarray, row: int, k: int) -> None:
    """Delete a row of a Cholesky factor, leaving k, and make it triangular again by Givens rotations."""
    for a in range(row, k):
        for b in range(a + 2):
            factor[a, b] = factor[a + 1, b]
    for b in range(row, k):
        length = np.sqrt(factor[b, b] ** 2 + factor[b, b + 1] ** 2)
        cos = factor[b, b] / length
        sin = factor[b, b + 1] / length
        for a in range(b, k):
            left = factor[a, b]
            right = factor[a, b + 1]
            factor[a, b] = cos * left + sin * right
            factor[a, b + 1] = cos * right - sin * left
