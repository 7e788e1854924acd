"""The options and the argument parsing that several commands share."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, override

from typer import Option
from typer.core import TyperCommand, TyperOption

JsonOption = Annotated[bool, Option("--json", help="Print only one JSON object of the scores.")]
PlotOption = Annotated[Path | None, Option(metavar="FILE", help="Save a figure as .png, .pdf or .svg.")]
DeviceOption = Annotated[str, Option(metavar="NAME", help="cpu, cuda, cuda:1, ... auto uses a GPU if there is one.")]
ProgressOption = Annotated[bool, Option(help="Show a progress bar for long computations on a terminal.")]
MatchRowsOption = Annotated[
    Literal["name", "position"], Option(help="Pair the files' rows by their names if they have any, or by position.")
]
ScaleOption = Annotated[
    list[str] | None,
    Option(metavar="[KEY=]FACTOR", help="Multiply the table's scores, or only the score KEY, by a factor such as 100."),
]
DigitsOption = Annotated[
    list[str] | None,
    Option(metavar="[KEY=]COUNT", help="The table's decimal places.  [default: three significant digits]"),
]


class StrictCommand(TyperCommand):
    """A command that rejects a repeated single-value option. By default, the last value would silently win."""

    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(args=list(args))
        for parameter, count in Counter(occurrences).items():
            if count > 1 and isinstance(parameter, TyperOption) and not (parameter.multiple or parameter.is_flag):
                ctx.fail(f"{parameter.opts[0]} takes one value, but is given {count} times.")
        return super().parse_args(ctx, args)


def drop_unset(**options: Any) -> dict[str, Any]:
    """Return the options that are not None."""
    return {name: value for name, value in options.items() if value is not None}
