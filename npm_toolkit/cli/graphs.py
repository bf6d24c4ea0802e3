"""Edge lists, for the commands that take ``--nodes``."""

from pathlib import Path
from typing import TYPE_CHECKING

from npm_toolkit.io.layout import Layout

if TYPE_CHECKING:
    from npm_toolkit.io.matrices import Matrix


def input_files(path: Path, nodes: str | None) -> list[Path]:
    """Return the files that a command reads, so that no output replaces one."""
    from npm_toolkit.io.nodes import node_files

    return [path, *node_files(nodes)] if nodes else [path]


def read_graph(path: Path, nodes: str, layout: Layout) -> "Matrix":
    from npm_toolkit.io.edges import read_edges
    from npm_toolkit.io.nodes import read_nodes

    return read_edges(path, layout, read_nodes(nodes, layout.encoding))
