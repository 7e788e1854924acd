"""Creates the communicator for torchmetrics' `process_group` and `dist_sync_fn` options."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from torch_corrmetrics._distributed.communicator import (
    LOCAL_COMMUNICATOR,
    CallbackCommunicator,
    Communicator,
    ProcessGroupCommunicator,
)


class GroupReference(NamedTuple):
    """Identifies a process group in a copy or a pickle of a metric. The group itself cannot be copied."""

    name: str
    ranks: tuple[int, ...]


_referenced_groups: WeakValueDictionary[GroupReference, dist.ProcessGroup] = WeakValueDictionary()


def create_reference(group: Any) -> Any:
    """Return a `GroupReference` for a process group, and any other value of `process_group` unchanged."""
    if not isinstance(group, dist.ProcessGroup):
        return group
    reference = GroupReference(group.group_name, tuple(dist.get_process_group_ranks(group)))
    _referenced_groups[reference] = group
    return reference


def get_rank_and_world_size(group: Any) -> tuple[int, int]:
    """Return this process's rank in `group`, and the size of `group`."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    if isinstance(group, GroupReference):
        group = _referenced_groups.get(group)
    return dist.get_rank(group), dist.get_world_size(group)


def create_communicator(
    group: Any, dist_sync_fn: Callable[..., list[Tensor]] | None, device: torch.device
) -> Communicator:
    """Return the communicator of the ranks in `group`, for a metric on `device`."""
    if isinstance(group, GroupReference):
        is_world = group.ranks == tuple(range(dist.get_world_size()))
        if group not in _referenced_groups and not is_world:
            raise RuntimeError(
                f"This metric was pickled with a process group of the ranks {list(group.ranks)}, which does not exist "
                "in this process. Set its `process_group` attribute again."
            )
        group = _referenced_groups.get(group)
    if dist_sync_fn is not None:
        return CallbackCommunicator(dist_sync_fn, group, device)
    if dist.get_world_size(group) == 1:
        return LOCAL_COMMUNICATOR
    return ProcessGroupCommunicator(group, device)
