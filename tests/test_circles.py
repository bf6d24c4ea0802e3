"""No file imports itself by way of others. Imports for types and inside functions count."""

from graphlib import TopologicalSorter

import grimp


def test_the_files_have_an_order_in_which_each_imports_only_earlier_ones():
    graph = grimp.build_graph("npm_toolkit", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # A circle raises an error that lists its files.
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("npm_toolkit.recommend.model") < order.index("npm_toolkit.recommend.ranking_model")
