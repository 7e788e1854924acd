"""Calls and peers that several areas use."""

import importlib.util
import math
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor
from torchmetrics import Metric

import torch_corrmetrics as tcm
from torch_corrmetrics import functional as F
from torch_corrmetrics._exports import to_snake_case

FLOAT32_TOLERANCE = 1e-4  # for a peer that computes in float32


def compute_t_and_c(x_high: Any, x_low: Tensor, k: int = 10, **options: Any) -> dict[str, Tensor]:
    """Return trustworthiness and continuity."""
    return F.evaluate_embedding(x_high, x_low, [tcm.Trustworthiness(k), tcm.Continuity(k)], **options)


def get_function(metric_class: type[Metric]) -> Callable[..., Any]:
    """Return the functional form of a metric."""
    return getattr(F, to_snake_case(metric_class.__name__))


def make_epoch(metric: Metric, inputs: Mapping[str, Any], batch_size: int) -> dict[str, Any]:
    """Return the `ours` and `call_count` of a `Case` that updates `metric` in batches and then computes it."""
    row_count = next(iter(inputs.values())).shape[0]
    ours = partial(_run_epoch, metric, inputs, row_count, batch_size)
    return {"ours": ours, "call_count": math.ceil(row_count / batch_size) + 1}


def run_python(*arguments: object, environment: Mapping[str, str] | None = None) -> str:
    """Run a new interpreter, and return its standard output."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=environment).stdout


def run_zadu(specifications: list[dict[str, Any]], x_high: Tensor, x_low: Tensor, labels: Tensor | None = None) -> Any:
    """Return zadu's scores. It shares its distances and ranks among the measures."""
    from zadu import ZADU, ExecutionConfig

    execution = None
    if x_high.is_cuda:
        execution = ExecutionConfig(backend="torch", device="cuda", dtype="float32", memory_budget="16GiB")
    scorer = ZADU(specifications, x_high.cpu().numpy(), execution=execution)
    return scorer.measure(x_low.cpu().numpy(), None if labels is None else labels.cpu().numpy())


@cache
def load_driada() -> ModuleType:
    """Load driada's metrics by path. Importing the package would need all its other dependencies."""
    directory = Path(importlib.util.find_spec("driada").origin).parent
    path = directory / "dim_reduction" / "manifold_metrics.py"
    specification = importlib.util.spec_from_file_location("driada_metrics", path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def _run_epoch(metric: Metric, inputs: Mapping[str, Any], row_count: int, batch_size: int) -> Any:
    metric.reset()
    for start in range(0, row_count, batch_size):
        metric.update(**{name: rows[start : start + batch_size] for name, rows in inputs.items()})
    return metric.compute()
