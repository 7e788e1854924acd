"""Lists the exports of `__init__.pyi` without importing them, so that `corrmetrics --help` does not load torch."""

import ast
import re
from pathlib import Path

FAMILIES = ("correspondence", "embedding", "reconstruction")
_IRREGULAR = {"OverlapIoU": "overlap_iou", "OverlapPCKAUC": "overlap_pck_auc", "PCKAUC": "pck_auc", "RNXAUC": "rnx_auc"}

_STUB = ast.parse(Path(__file__).with_name("__init__.pyi").read_text(encoding="utf-8"))
MODULES = {  # the module of each exported name, such as "embedding.distances"
    alias.name: statement.module
    for statement in _STUB.body
    if isinstance(statement, ast.ImportFrom) and statement.module
    for alias in statement.names
}


def to_snake_case(name: str) -> str:
    """Convert a metric's class name to its function name, which is also its key in an evaluator and in the command."""
    return _IRREGULAR.get(name) or re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def get_family_names(family: str) -> list[str]:
    """Return the names of the classes and functions that `family` exports."""
    return [name for name, module in MODULES.items() if module.startswith(f"{family}.")]


def get_metric_class_names(family: str) -> list[str]:
    """Return the names of the metric classes of `family`, without their base classes and their evaluator."""
    return [
        name for name in get_family_names(family) if name[0].isupper() and not name.endswith(("Metric", "Evaluator"))
    ]


FUNCTIONS = [name for family in FAMILIES for name in get_family_names(family) if name[0].islower()]
