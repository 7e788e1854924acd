"""Importing KeOps and compiling its formulas: on first use, without output, and in one process at a time."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor


def check_runtime(device: torch.device) -> None:
    """Raise unless KeOps can compile and run a formula on `device`."""
    with _lock_compiler():
        import pykeops

    if device.type == "cuda" and not pykeops.config.gpu_available:
        raise RuntimeError("KeOps did not find the CUDA toolkit")
    ones = torch.ones(2, 1, dtype=torch.float64, device=device)
    sum_products = compile_reduction("x * y", ("x = Vi(1)", "y = Vj(1)"), device)
    result = float(sum_products(ones, ones)[0])
    if result != 2:
        raise RuntimeError(f"KeOps computed {result} for a test sum whose value is 2")


@cache
def compile_reduction(
    formula: str, variables: tuple[str, ...], device: torch.device, smallest_count: int | None = None
) -> Callable[..., Any]:
    """Compile a float64 reduction over j: the sum, or the `smallest_count` smallest values and their indices."""
    from pykeops.torch import Genred

    reduction_name = "KMin_ArgKMin" if smallest_count else "Sum"
    routine = Genred(formula, list(variables), reduction_name, axis=1, opt_arg=smallest_count, use_fast_math=False)

    def run_reduction(*operands: Tensor) -> Any:
        contiguous_operands = [operand.contiguous() for operand in operands]
        if device.type != "cuda":
            return routine(*contiguous_operands, backend="CPU")
        # KeOps leaves its device's context current. It launches on the null stream, which does not wait for torch's
        # other streams, and it returns only once the device is idle.
        with torch.cuda.device(device):
            torch.cuda.current_stream().synchronize()
            return routine(*contiguous_operands, backend="GPU_1D", device_id=device.index)

    widths = [int(variable.rstrip(")").rpartition("(")[2]) for variable in variables]
    with _lock_compiler():  # KeOps compiles on the first call
        run_reduction(*(torch.zeros(2, width, dtype=torch.float64, device=device) for width in widths))
    return run_reduction


@contextmanager
def _lock_compiler() -> Iterator[None]:
    """Discard the output of KeOps and lock its cache, which concurrent writes by several ranks would corrupt."""
    cache_directory = Path(os.environ.get("KEOPS_CACHE_FOLDER") or Path.home() / ".cache")
    cache_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(cache_directory / "torch_corrmetrics_keops.lock"), redirect_stdout(io.StringIO()):
        yield
