import numpy as np
import pandas as pd
import pytest

from npm_toolkit.reading.edge_lists import read_edges, read_nodes
from npm_toolkit.reading.layout import Layout

PATH = [[0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "numbers.txt").write_text("1\n2\n3\n4\n")
    (tmp_path / "tags.txt").write_text("#a\n#b\n#c\n#d\n")

    def read(text, nodes):
        (tmp_path / "edges").write_bytes(text.encode())
        return read_edges(tmp_path / "edges", Layout(), read_nodes(nodes, None))

    return read


@pytest.mark.parametrize(
    ("text", "nodes"),
    [
        ("# Nodes: 3 Edges: 4\r\n# FromNodeId\tToNodeId\r\n0\t1\r\n1\t0\r\n3\t3\r\n2\t1\r\n", "4"),
        ("#FromNodeId ToNodeId\n0 1\n# more\n1 2\n# end\n", "4"),
        ("% sym positive\n% 2 3 3\n1 2 5 1400000000\n2 3\t1\t1400000001 \n", "1-4"),
        ("% asym unweighted\n1 2\n3 2\n", "1..4"),
        ("0 1 {}\n1 2 {'weight': 2}\n", "4"),
        ("0 1 {'weight': 2, 'tag': 'a \"b\"'}\n1 2 {'weight': 2, 'tag': {}}\n", "4"),
        ("0,1,{}\n1,2,{'weight': 2, 'at': 3}\n", "4"),
        ("0 1 0.5\n1 2 2.0\n", "4"),
        ("0.000000000000000000e+00 1.000000000000000000e+00\n1.0 2\n", "4"),
        ("source,target\n1.0,2\n2,3.0\n", "numbers.txt"),
        ("#,source,target\n1,0,1\n2,1,2\n", "4"),
        ("# tags seen together\n#a #b\n#b #c\n", "tags.txt"),
    ],
)
def test_every_dialect_gives_the_same_graph(read, text, nodes):
    assert read(text, nodes).values.toarray().tolist() == PATH


@pytest.mark.parametrize("nodes", ["1-2,1-4", "1..2,numbers.txt"])
def test_the_sides_of_a_bipartite_graph_stay_apart(read, nodes):
    graph = read("% bip unweighted\n% 2 2 4\n1 1\n2 3\n", nodes)
    assert list(graph.row_ids) == ["left:1", "left:2", "right:1", "right:2", "right:3", "right:4"]
    assert np.argwhere(graph.values.toarray()).tolist() == [[0, 2], [1, 4], [2, 0], [4, 1]]


@pytest.mark.parametrize(
    ("text", "nodes", "message"),
    [
        ("# a\n1 2\n2 3\n", "3", 'line 3: node "3".*pass --nodes 1-3'),
        ("0 1\n1 2\n", "1-3", 'line 1: node "0" is not among the 3 nodes'),
        ("0 1\n1 02\n", "3", 'node "02"'),
        ("0,1\n1,\n", "3", "line 2: the node is empty"),
        ("% bip unweighted\n1 1\n", "1-3", "bipartite.*LEFT,RIGHT"),
        ("% bip unweighted\n1 3\n", "2,3", "3 right nodes.*--nodes 1-2,1-3"),
        ("% sym unweighted\n1 2\n", "1-3,1-3", "one set of nodes"),
        ("0 1\n", "100000001", "the most is 100,000,000"),
        ("0 1\n", "9" * 30, "the most is 100,000,000"),
        ("0 1\n", "60000000,60000000", "the most is 100,000,000"),
        ("0 1\n", "4,039", "one count or two sides"),
        ("0 1\n", "5-1", "holds no nodes"),
        ("0 1\n", "1,2,3", "LEFT,RIGHT"),
    ],
)
def test_nodes_that_do_not_fit_stop_with_the_cause(read, text, nodes, message):
    with pytest.raises(ValueError, match=message):
        read(text, nodes)


def test_a_large_range_is_not_spelled_out():
    (nodes,) = read_nodes("1-100000000", None)
    assert isinstance(nodes, pd.RangeIndex)
    assert (nodes[0], nodes[-1]) == (1, 100_000_000)
