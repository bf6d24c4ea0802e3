"""A graph: the public nodes that ``--nodes`` declares, and an edge list or an adjacency matrix on them."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from npm_toolkit.data.limits import MAX_SIDE
from npm_toolkit.reading.arrays import load_array
from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.long import find_columns, read_id_list
from npm_toolkit.reading.matrices import Matrix
from npm_toolkit.reading.outline import Header
from npm_toolkit.reading.sources import is_array, read_table
from npm_toolkit.reading.spelling import is_number, is_word, shown
from npm_toolkit.reading.table import Table, log, read_ids
from npm_toolkit.reading.text import rewrite

_ENDS = ("source", "target")
_KONECT_KIND = re.compile(rb"\s*%\s*(sym|asym|bip)(?:artite)?\b", re.IGNORECASE)
# networkx ends a line with a dictionary, whose own spaces and commas do not separate cells.
_ATTRIBUTES = r"""[ \t,;|]\{(['"].*)?\}[ \t]*$"""

_SIDES = ("left", "right")
_RANGE = re.compile(r"(?:(\d+)(?:-|\.\.))?(\d+)")
# 3, 3.0 and NumPy's 3.0e+00, with few enough digits to be exact as a float. 007 is text.
_NUMBER = r"^(0|[1-9]\d{0,14})(\.\d*)?([eE]\+?\d{1,2})?$"


def read_edges(path: Path, layout: Layout, sides: list[pd.Index], key: str | None = None) -> Matrix:
    """Return the symmetric 0/1 adjacency matrix on the caller's nodes, with no self-loops.

    With two `sides`, each edge runs from the first to the second, whose rows follow those of the first.
    """
    sources, targets = _entries(path, sides, key) if is_array(path) else _lines(path, layout, sides)
    if len(sides) == 2:
        targets = targets + len(sides[0])
    loops = sources == targets
    sources = sources[~loops]
    targets = targets[~loops]
    ids = _node_labels(sides)
    both_ways = (np.concatenate([sources, targets]), np.concatenate([targets, sources]))
    adjacency = scipy.sparse.csr_array((np.ones(2 * len(sources)), both_ways), shape=(len(ids), len(ids)))
    adjacency.data[:] = 1
    log.info("%s", f"{path} has {adjacency.nnz // 2:,} undirected edges; {loops.sum():,} self-loops dropped.")
    return Matrix(adjacency, ids, ids)


def _entries(path: Path, sides: list[pd.Index], key: str | None) -> tuple[np.ndarray, np.ndarray]:
    matrix = load_array(path, key)
    shape = (len(sides[0]), len(sides[-1]))
    if matrix.shape != shape:
        raise ValueError(
            f"{path} has the shape {matrix.shape}, and --nodes declares {shape}. "
            "An array must be the adjacency matrix, with a row for each node."
        )
    sources, targets = matrix.nonzero()
    return sources.astype(np.int64), targets.astype(np.int64)


def _lines(path: Path, layout: Layout, sides: list[pd.Index]) -> tuple[np.ndarray, np.ndarray]:
    tidy = partial(_without_remarks, path=path, layout=layout, sides=sides)
    layout = replace(layout, comments=layout.comments or "none")

    def is_header(row: list[str], _: list[list[str]]) -> bool:
        """Go by the public nodes, so that no other edge decides whether this line is one."""
        has_node = any((_positions_in(side, pd.Index(row, dtype=str)) >= 0).any() for side in sides)
        return not has_node and any(map(is_word, row)) and not any(map(is_number, row))

    header = Header(lambda _: False, is_header, names=layout.column_names)
    table = read_table(path, layout, header, tidy=tidy)
    source, target = find_columns(table, _ENDS).positions
    table.report(f"source = column {table.label(source)}, target = column {table.label(target)}")
    return _read_end(table, source, sides, 0), _read_end(table, target, sides, 1)


def _without_remarks(text: bytes, path: Path, layout: Layout, sides: list[pd.Index]) -> bytes:
    """Blank the comments and cut off edges' attributes. Every line keeps its number."""
    if kind := _KONECT_KIND.match(text):
        is_bipartite = kind[1].lower() == b"bip"
        if is_bipartite and len(sides) == 1:
            raise ValueError(
                f"{path} declares itself bipartite, so node 1 on the left is not node 1 on the right. "
                "Give both sides as --nodes LEFT,RIGHT, such as --nodes 1-600,1-400."
            )
        if not is_bipartite and len(sides) == 2:
            raise ValueError(f"{path} declares one set of nodes, and --nodes gives two. Give one, as 1-N.")
        # KONECT mixes tabs and spaces.
        text = text.replace(b"\t", b" ")
    listed = [side for side in sides if not isinstance(side, pd.RangeIndex)]
    for mark in "" if layout.comments else layout.comment_marks:
        # Where nodes are hashtags, only a mark that stands alone opens a comment. "#,from,to" is a header.
        follows = r"[ \t]" if any(side.str.startswith(mark).any() for side in listed) else r"[^,;\n]"
        text = rewrite(text, rf"^[ \t]*{mark}(?:{follows}.*)?$", "")
    return rewrite(text, _ATTRIBUTES, "") if b"{" in text else text


def _read_end(table: Table, column: int, sides: list[pd.Index], end: int) -> np.ndarray:
    """Return the position among its side's nodes of each edge's first or second end."""
    nodes, side = (sides[end], f"{_SIDES[end]} ") if len(sides) == 2 else (sides[0], "")
    ids = read_ids(table, column, "node")
    positions = _positions_in(nodes, ids.categories)[ids.codes]
    if (positions >= 0).all():
        return positions
    row = int(np.argmax(positions < 0))
    advice = (
        "Give --nodes a count N for the nodes 0 to N - 1, a range such as 1-N, or a file that lists them."
    )
    if isinstance(nodes, pd.RangeIndex) and nodes.start == 0 and ids[row] == str(len(nodes)):
        ranges = ",".join(f"1-{len(each)}" for each in sides)
        advice = f"They run from 0 to {len(nodes) - 1}. If yours are numbered from 1, pass --nodes {ranges}."
    elif row == 0 and not table.names:
        advice += " Pass --header if the line names the columns."
    raise ValueError(
        f'{table.where(row)}: node "{shown(ids[row])}" is not among the {len(nodes):,} {side}nodes. {advice}'
    )


def read_nodes(declared: str, encoding: str | None) -> list[pd.Index]:
    """Return one set of nodes, or the two sides of a bipartite graph. Numbered nodes are a `RangeIndex`."""
    if re.fullmatch(r"\d{1,3}(,\d{3})+", declared):
        raise ValueError(
            f"--nodes {declared} could be one count or two sides. "
            "Write a count with no commas, or two sides as ranges such as 1-600,1-400."
        )
    parts = _parts(declared)
    if len(parts) > len(_SIDES) or not all(parts):
        raise ValueError(
            f'--nodes is "{declared}". Pass N, FIRST-LAST, a file, or two of these as LEFT,RIGHT.'
        )
    sides = [_read_side(part, encoding) for part in parts]
    _refuse_too_many(sum(map(len, sides)))
    return sides


def node_files(declared: str) -> list[Path]:
    return [Path(part) for part in _parts(declared) if not _RANGE.fullmatch(part)]


def _node_labels(sides: list[pd.Index]) -> pd.Index:
    """Return each node's id. Those of a bipartite graph say their side, as in ``left:1``."""
    if len(sides) == 1:
        return sides[0]
    named = [
        pc.binary_join_element_wise(name, pa.array(side).cast(pa.string()), ":")
        for name, side in zip(_SIDES, sides, strict=True)
    ]
    return pd.Index(pa.chunked_array(named), dtype="string[pyarrow]")


def _positions_in(nodes: pd.Index, ids: pd.Index) -> np.ndarray:
    """Return where each id stands among the nodes, or -1."""
    if not isinstance(nodes, pd.RangeIndex):
        return nodes.get_indexer(ids)
    texts = pa.array(ids, pa.string())
    numbers = np.asarray(pc.if_else(pc.match_substring_regex(texts, _NUMBER), texts, "-1").cast(pa.float64()))
    known = (numbers >= nodes.start) & (numbers < nodes.stop) & (numbers % 1 == 0)
    return np.where(known, numbers - nodes.start, -1).astype(np.int64)


def _parts(declared: str) -> list[str]:
    return [declared] if Path(declared).is_file() else [part.strip() for part in declared.split(",")]


def _read_side(declared: str, encoding: str | None) -> pd.Index:
    if not (match := _RANGE.fullmatch(declared)):
        if not Path(declared).exists():
            raise FileNotFoundError(
                f"{declared} does not exist. Give --nodes a count, a range such as 1-500, or a file of ids."
            )
        return read_id_list(Path(declared), "node", encoding).categories
    first, last = (int(match[1]), int(match[2])) if match[1] else (0, int(match[2]) - 1)
    if last < first:
        raise ValueError(f"--nodes {declared} holds no nodes. Pass a count, or a range such as 1-500.")
    _refuse_too_many(last - first + 1)
    if not re.match(_NUMBER, str(last)):
        raise ValueError(f"--nodes {declared} has ids of over 15 digits. List them in a file.")
    return pd.RangeIndex(first, last + 1)


def _refuse_too_many(count: int) -> None:
    if count > MAX_SIDE:
        raise ValueError(
            f"--nodes declares {count:,} nodes, and the most is {MAX_SIDE:,}. "
            "If the ids are large but few, list them in a file."
        )
