"""The import rules of the package, checked on its source."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import torch_corrmetrics

ROOT = Path(torch_corrmetrics.__file__).parent
FAMILIES = {"correspondence", "embedding", "reconstruction"}
COMPILERS = {"numba", "llvmlite", "triton", "pykeops"}

# A package imports only from earlier layers. The engine and `_distributed` form one layer: an operation shares its
# work through a communicator, which allocates and hashes through the engine. Their modules still have no cycle.
LAYERS = [
    {"_exports", "_extras", "_memoize"},
    {"_distributed", "_engine"},
    {"_metric"},
    {"io"},
    {"geometry"},
    FAMILIES,
    {"functional"},
    {"lightning", "plot", "precompile"},
    {"cli"},
    {"__main__"},
]
ENGINE_INTERFACE = {
    *("neighbors", "all_pairs", "row_sums", "products", "paths", "soft_maps"),
    *("context", "space", "memory", "hashing", "sorting", "sparse.csr", "sparse.space"),
}

TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text("utf-8"))
    for path in sorted(ROOT.rglob("*.py"))
}


def iterate_imports(nodes):
    """Yield the absolute name of each module that the import statements among `nodes` refer to."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.module is not None
            assert node.level == 0, "relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule.removeprefix("torch_corrmetrics.") in TREES else node.module


def get_package_imports(nodes):
    prefix = "torch_corrmetrics."
    return {name.removeprefix(prefix) for name in iterate_imports(nodes) if name.startswith(prefix)}


def get_package(module):
    return module.partition(".")[0]


IMPORTS = [
    (module, imported)
    for module, tree in TREES.items()
    for imported in sorted(get_package_imports(ast.walk(tree)))
    if module != "__init__"
]


def test_only_the_engine_imports_a_compiler():
    users = {
        module for module, tree in TREES.items() if COMPILERS & set(map(get_package, iterate_imports(ast.walk(tree))))
    }
    assert {get_package(module) for module in users} == {"_engine"}


def test_other_packages_use_only_the_interface_of_the_engine():
    violations = [
        (module, imported)
        for module, imported in IMPORTS
        if get_package(imported) == "_engine"
        and get_package(module) not in ("_engine", "precompile")  # the latter fills the kernel cache
        and imported.removeprefix("_engine.") not in ENGINE_INTERFACE
    ]
    assert violations == []


def test_imports_run_one_way_and_families_do_not_import_each_other():
    layer_by_package = {package: number for number, layer in enumerate(LAYERS) for package in layer}
    violations = [
        (module, imported)
        for module, imported in IMPORTS
        if get_package(module) != get_package(imported)
        and {get_package(module), get_package(imported)} != {"_distributed", "_engine"}
        and layer_by_package[get_package(imported)] >= layer_by_package[get_package(module)]
    ]
    assert violations == []


def test_modules_have_no_import_cycle():
    TopologicalSorter({module: get_package_imports(tree.body) for module, tree in TREES.items()}).prepare()


def test_arguments_are_never_passed_through_locals():
    callers = [
        module
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
        if node.func.id == "locals" or (node.func.id == "vars" and not node.args)
    ]
    assert callers == []


def test_private_torchmetrics_methods_are_overridden_in_one_module():
    from torchmetrics import Metric

    private_methods = {name for name in dir(Metric) if name.startswith("_") and not name.startswith("__")}
    overriders = {
        module
        for module, tree in TREES.items()
        if get_package(module) in {"_metric", "plot", *FAMILIES}
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
        and node.bases
        and any(isinstance(member, ast.FunctionDef) and member.name in private_methods for member in node.body)
    }
    assert overriders == {"_metric.torchmetrics_compat"}
