"""The options of every metric, as types that an editor can show. docs/behaviour.md describes them."""

from collections.abc import Callable
from typing import Any, Literal, TypedDict

from torch import Tensor

type Backend = Literal["auto", "torch", "cpu", "keops", "triton"]


class Options(TypedDict, total=False):
    """The options of every function and class."""

    key: str | None
    validate_args: bool
    backend: Backend
    progress: bool


class ClassOptions(TypedDict, total=False):
    """The options that only a class takes."""

    prefix: str | None
    postfix: str | None
    compute_on_cpu: bool
    compute_with_cache: bool
    dist_sync_fn: Callable[..., list[Tensor]] | None
    dist_sync_on_step: bool
    distributed_available_fn: Callable[[], bool] | None
    process_group: Any
    sync_on_compute: bool
