"""Edge lists, as SNAP, KONECT, networkx and spreadsheets write them."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from npm_toolkit.io.cells import SAMPLE_ROWS
from npm_toolkit.io.layout import Layout
from npm_toolkit.io.long import read_roles
from npm_toolkit.io.matrices import Matrix
from npm_toolkit.io.nodes import SIDES, node_labels, positions_in
from npm_toolkit.io.shown import shown
from npm_toolkit.io.table import Table

_KONECT_KIND = re.compile(r"^\s*%\s*(sym|asym|bip)(?:artite)?\b", re.MULTILINE | re.IGNORECASE)
# networkx ends a line with a dictionary, whose own spaces and commas do not separate cells.
_ATTRIBUTES = r"""[\s,;|]\{(['"].*)?\}\s*$"""


def read_edges(path: Path, layout: Layout, sides: list[pd.Index]) -> Matrix:
    """Return the symmetric 0/1 adjacency matrix on the caller's nodes, with no self-loops.

    With two `sides`, each edge runs from the first to the second, whose rows follow those of the first.
    """
    findings: list[str] = []
    tidy = partial(_without_remarks, path=path, sides=sides, findings=findings)
    if layout.comments:
        tidy = partial(pc.replace_substring_regex, pattern=_ATTRIBUTES, replacement="")
    table, found = read_roles(path, layout, ("source", "target"), tidy)
    sources, targets = (_read_end(table, column, sides, end) for end, column in enumerate(found.positions))
    if len(sides) == 2:
        targets += len(sides[0])
    if (loops := sources == targets).any():
        findings.append(f"{loops.sum():,} self-loops dropped")
        sources, targets = sources[~loops], targets[~loops]
    ids = node_labels(sides)
    both_ways = (np.concatenate([sources, targets]), np.concatenate([targets, sources]))
    adjacency = scipy.sparse.csr_array((np.ones(2 * len(sources)), both_ways), shape=(len(ids), len(ids)))
    adjacency.data[:] = 1
    findings.append(f"{len(table.rows):,} lines give {adjacency.nnz // 2:,} undirected edges of weight 1")
    table.report(findings)
    return Matrix(adjacency, ids, ids)


def _without_remarks(lines: pa.Array, path: Path, sides: list[pd.Index], findings: list[str]) -> pa.Array:
    """Blank the comments and cut off edges' attributes. Every line keeps its number."""
    if kind := _KONECT_KIND.search("\n".join(lines.slice(0, SAMPLE_ROWS).to_pylist())):
        _check_sides(path, kind[1].lower() == "bip", len(sides))
        # KONECT mixes tabs and spaces.
        lines = pc.replace_substring(lines, "\t", " ")
    listed = [side for side in sides if not isinstance(side, pd.RangeIndex)]
    # Where nodes are hashtags, only a mark that stands alone opens a comment. "#,from,to" is a header.
    marks = [
        rf"{mark}(\s|$)" if any(side.str.startswith(mark).any() for side in listed) else f"{mark}([^,;]|$)"
        for mark in "#%"
    ]
    is_comment = pc.match_substring_regex(lines, rf"^\s*({'|'.join(marks)})")
    if n_comments := pc.sum(is_comment).as_py():
        findings.append(f"{n_comments:,} comment lines skipped")
    return pc.replace_substring_regex(pc.if_else(is_comment, "", lines), _ATTRIBUTES, "")


def _check_sides(path: Path, bipartite: bool, n_sides: int) -> None:
    if bipartite and n_sides == 1:
        raise ValueError(
            f"{path} declares itself bipartite, so node 1 on the left is not node 1 on the right. "
            "Give both sides as --nodes LEFT,RIGHT, such as --nodes 1-600,1-400."
        )
    if not bipartite and n_sides == 2:
        raise ValueError(f"{path} declares one set of nodes, and --nodes gives two sides. Give one, as 1-N.")


def _read_end(table: Table, column: int, sides: list[pd.Index], end: int) -> np.ndarray:
    """Return the position among its side's nodes of each edge's first or second end."""
    nodes, side = (sides[end], f"{SIDES[end]} ") if len(sides) == 2 else (sides[0], "")
    cells = table.rows.block([column])
    encoded = cells.dictionary_encode()
    positions = positions_in(nodes, encoded.dictionary)[np.asarray(encoded.indices)]
    if (positions >= 0).all():
        return positions
    row = int(np.argmax(positions < 0))
    if not (cell := cells[row].as_py()):
        raise ValueError(f"{table.where(row)}: the node is empty. Fill it in, or delete the line.")
    advice = (
        "Give --nodes a count N for the nodes 0 to N - 1, a range such as 1-N, or a file that lists them."
    )
    if isinstance(nodes, pd.RangeIndex) and nodes.start == 0 and cell.partition(".")[0] == str(len(nodes)):
        ranges = ",".join(f"1-{len(each)}" for each in sides)
        advice = f"They run from 0 to {len(nodes) - 1}. If yours are numbered from 1, pass --nodes {ranges}."
    raise ValueError(
        f'{table.where(row)}: node "{shown(cell)}" is not among the {len(nodes):,} {side}nodes. {advice}'
    )
