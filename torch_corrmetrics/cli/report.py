"""The result of a command, and its formatting as a text table or as JSON."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# True if higher is better, False if lower is better, the optimal value of a ratio, or None.
type Direction = bool | float | None

UNNAMED = ""  # the name of the only candidate or method, if the user gave it none
OPTIMAL_VALUES = {"edge_distortion": 1.0}  # by metric name


def describe_direction(direction: Direction) -> str:
    """Return the note that tells which values of a score are better."""
    if direction is None:
        return ""
    if isinstance(direction, bool):
        return "higher is better" if direction else "lower is better"
    return f"best at {direction:g}"


@dataclass
class Report:
    """The scores of one or more candidates, with the conventions under which they were computed."""

    scores: Mapping[str, Mapping[str, Any]]  # by candidate, then by key
    notes: Mapping[str, str]  # by key
    conventions: Mapping[str, str]
    panels: Sequence[Callable[..., Any]] = ()  # of the `--plot` figure; each takes the keyword `ax`
    writers: dict[str, Callable[[Path], Any]] = field(default_factory=dict)  # by the flag of the output file
    standard_errors: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # structured like `scores`

    def format_json(self) -> str:
        """Return strict JSON, with null for an undefined score. An `UNNAMED` candidate gives a flat object."""
        results = {}
        for name, scores in self.scores.items():
            errors = {f"{key}_standard_error": error for key, error in self.standard_errors.get(name, {}).items()}
            numbers = {key: float(value) for key, value in {**scores, **errors}.items()}
            results[name] = {key: value if math.isfinite(value) else None for key, value in numbers.items()}
        return json.dumps(results.get(UNNAMED, results))

    def format_table(self) -> str:
        """Return the scores to 6 significant digits, followed by the conventions."""
        names = list(self.scores)
        keys = list(dict.fromkeys(key for scores in self.scores.values() for key in scores))
        footer = dict(self.conventions)
        if len(names) > len(keys):  # the longer axis is vertical
            rows = [["", *keys]]
            rows += [[name, *(self._format_cell(name, key) for key in keys)] for name in names]
            footer = {**self.notes, **footer}
        else:
            rows = [] if names == [UNNAMED] else [["", *names, ""]]
            rows += [[key, *(self._format_cell(name, key) for name in names), self.notes.get(key, "")] for key in keys]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        widths[0] = max(widths[0], *map(len, footer))
        lines = ["  ".join(map(str.ljust, row, widths)) for row in rows]
        lines.append("")
        lines += [f"{topic:{widths[0]}}  {text}" for topic, text in footer.items()]
        return "\n".join(line.rstrip() for line in lines)

    def _format_cell(self, name: str, key: str) -> str:
        if key not in self.scores[name]:
            return ""
        text = f"{float(self.scores[name][key]):.6g}"
        error = self.standard_errors.get(name, {}).get(key)
        return text if error is None else f"{text} ± {float(error):.2g}"
