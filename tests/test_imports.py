from graphlib import TopologicalSorter

import grimp


def test_no_file_imports_itself_by_way_of_others():
    """import-linter compares siblings, so it would miss a cycle through a package's own ``__init__``."""
    graph = grimp.build_graph(
        "radedge", "radedge_build", "radedge_calibration", "radedge_bench", cache_dir=None
    )
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # A cycle raises an error that lists its files.
    assert order.index("radedge.errors") < order.index("radedge.cli.app")
