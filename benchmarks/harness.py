"""Timing each case beside its peer, and checking its targets.

An area is a module with one or both of two generators of `Case`s: `generate_targets(device)`, with fixed inputs, and
`generate_sweep(device, sampler)`, whose sizes and seeds come from `--seed`.
"""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from benchmarks.timing import measure_peak_mib, time_call, time_round, wait_until_idle
from torch_corrmetrics._engine.dispatch import ignore_startup_time

CALL_ALLOWANCE_SECONDS = {"cpu": 1e-3, "cuda": 0.3e-3}
NOISE_FACTOR = 0.85  # a ratio target passes at this fraction of its figure
ROUND_COUNT = 3
RETRY_ROUND_COUNT = 7
SLOW_CALL_SECONDS = 1.0  # above this, one round is enough
UNREPEATED_PEER_SECONDS = 3.0  # a peer that takes longer is timed by its first call


@dataclass
class Case:
    """One row of the table.

    Attributes:
        name: the row's label.
        ours: takes no arguments, and returns our scores.
        peer: the same for the code that we are compared with.
        peer_name: its label.
        tolerance: on the difference of the scores. None if the peer's definition differs on purpose.
        min_ratio: the target for the peer's time divided by ours; 0 for no target. By default we must finish within the
            peer's time plus `CALL_ALLOWANCE_SECONDS` for each call.
        max_seconds: the target for our time.
        max_mib: the target for our peak memory.
        aim: the figure to tune toward, which is printed but not enforced.
        call_count: how many public calls `ours` makes.
        startup_seconds: a further allowance, for the import of torchmetrics by the command.
        warm_up_peer: a small job for a slow peer that compiles on its first call.
        note: takes our scores and the peer's, and returns a remark such as the peer's recall.
    """

    name: str
    ours: Callable[[], Any]
    peer: Callable[[], Any] | None = None
    peer_name: str = ""
    tolerance: float | None = 1e-6
    min_ratio: float | None = None
    max_seconds: float | None = None
    max_mib: float | None = None
    aim: str = ""
    call_count: int = 1
    startup_seconds: float = 0.0
    warm_up_peer: Callable[[], Any] | None = None
    note: Callable[[Any, Any], str] | None = None


@dataclass
class Measurement:
    """One side's scores and time."""

    value: Any
    seconds: float
    is_slow: bool  # whether a call takes over `SLOW_CALL_SECONDS`, including any process that it starts


def run_cases(cases: Iterable[Case], device: torch.device, round_seconds: float) -> list[str]:
    """Print a Markdown row per case, and return the names of those that miss a target or disagree with the peer."""
    print("| case | ours | peak MiB | peer | peer's time | ratio | must reach | aim for | verdict |")
    print("| --- " * 9 + "|")
    failed_names = []
    previous_peer = None
    peer = None
    for case in cases:
        with ignore_startup_time():  # compiles and loads every kernel that a long session would use
            ours = _measure_first_call(case.ours, device)
        if case.peer is not previous_peer:  # consecutive cases may share a slow peer
            peer = _warm_up_peer(case, device)
            previous_peer = case.peer
        _time_alternately(case, ours, peer, device, round_seconds, ROUND_COUNT)
        if not all(_check_time_targets(case, ours, peer, device).values()):
            # One stall of the machine must not fail a case, so a longer measurement replaces the first.
            _time_alternately(case, ours, peer, device, 2 * round_seconds, RETRY_ROUND_COUNT)
        if not _report_case(case, ours, peer, device):
            failed_names.append(case.name)
    return failed_names


def format_duration(seconds: float) -> str:
    """Format a time with three significant digits."""
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def _warm_up_peer(case: Case, device: torch.device) -> Measurement | None:
    if case.peer is None:
        return None
    if case.warm_up_peer is not None:
        case.warm_up_peer()
    wait_until_idle()
    return _measure_first_call(case.peer, device)


def _measure_first_call(call: Callable[[], Any], device: torch.device) -> Measurement:
    start_time = time.perf_counter()
    value, seconds = time_call(call, device)
    return Measurement(value, seconds, is_slow=time.perf_counter() - start_time > SLOW_CALL_SECONDS)


def _time_alternately(
    case: Case,
    ours: Measurement,
    peer: Measurement | None,
    device: torch.device,
    round_seconds: float,
    round_count: int,
) -> None:
    """Set each side's time to its median over alternating rounds, so that a slow period affects both."""
    sides = [(case.ours, ours)]
    if case.peer is not None and peer is not None and peer.seconds < UNREPEATED_PEER_SECONDS:
        sides.append((case.peer, peer))
    if any(measurement.is_slow for _, measurement in sides):
        round_count //= 2
    rounds = [[time_round(call, device, round_seconds) for call, _ in sides] for _ in range(round_count)]
    for (_, measurement), times in zip(sides, zip(*rounds, strict=True), strict=True):
        measurement.seconds = statistics.median(times)


def _check_time_targets(
    case: Case, ours: Measurement, peer: Measurement | None, device: torch.device
) -> dict[str, bool]:
    """Return the description of each time target, and whether it is met."""
    targets = {}
    if peer is not None and case.min_ratio is None:
        allowance = case.call_count * CALL_ALLOWANCE_SECONDS[device.type] + case.startup_seconds
        targets[f"peer + {format_duration(allowance)}"] = ours.seconds <= peer.seconds + allowance
    elif peer is not None and case.min_ratio:
        targets[f"{case.min_ratio:.3g}×"] = peer.seconds / ours.seconds >= NOISE_FACTOR * case.min_ratio
    if case.max_seconds is not None:
        targets[format_duration(case.max_seconds)] = ours.seconds <= case.max_seconds
    return targets


def _report_case(case: Case, ours: Measurement, peer: Measurement | None, device: torch.device) -> bool:
    """Print the case's row, and return whether it passed."""
    targets = _check_time_targets(case, ours, peer, device)
    memory_cell = ""
    if case.max_mib is not None:
        peak_mib = measure_peak_mib(case.ours, device)
        memory_cell = f"{peak_mib:.0f}"
        targets[f"{case.max_mib:.0f} MiB"] = peak_mib <= case.max_mib
    failures = [f"MISSED {target}" for target, is_met in targets.items() if not is_met]
    peer_cells = ["", "", ""]
    remark = ""
    if peer is not None:
        peer_cells = [case.peer_name, format_duration(peer.seconds), f"{peer.seconds / ours.seconds:.3g}×"]
        if case.tolerance is not None and not _are_close(ours.value, peer.value, case.tolerance):
            failures.append(f"VALUES DIFFER: {_flatten(ours.value)[:3]} against {_flatten(peer.value)[:3]}")
        if case.note is not None:
            remark = f" ({case.note(ours.value, peer.value)})"
    verdict = ("; ".join(failures) or "ok") + remark
    cells = [case.name, format_duration(ours.seconds), memory_cell, *peer_cells, ", ".join(targets), case.aim, verdict]
    print("| " + " | ".join(cells) + " |", flush=True)
    return not failures


def _are_close(actual: Any, expected: Any, tolerance: float) -> bool:
    actual_values = _flatten(actual)
    expected_values = _flatten(expected)
    if actual_values.shape != expected_values.shape:
        return False
    return np.allclose(actual_values, expected_values, rtol=tolerance, atol=tolerance)


def _flatten(value: Any) -> np.ndarray:
    """Convert a score, or a dict or sequence of scores, to a flat array."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return np.concatenate([_flatten(item) for item in value])
    return np.ravel(value.cpu().numpy() if isinstance(value, torch.Tensor) else value).astype(float)
