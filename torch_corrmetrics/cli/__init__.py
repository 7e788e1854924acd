"""The `corrmetrics` command. Torch is imported only when a command runs, so that `--help` is fast."""

import atexit
import gc
import os
import re
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any

from torch_corrmetrics._extras import import_optional

# Reported in one line, without a traceback.
USER_ERRORS = (ValueError, TypeError, OSError, MemoryError, ImportError, RuntimeError)
NONZERO_RANK_EXIT_DELAY_SECONDS = 10
# The command-line names of the arguments that the library's messages mention.
POSITIONAL_NAMES = {"x_high": "HIGH", "x_low": "LOW", "embedding": "EMBEDDING", "target": "TARGET"}
OPTION_NAMES = ("labels", "batch_labels", "n_queries", "max_samples", "unit", "embedding_unit", "manifold", "split")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status: 1 for invalid input, 2 for invalid usage."""
    if arguments is None:
        arguments = sys.argv[1:]
        _configure_process()
    try:
        import_optional("typer", "cli")
        from torch_corrmetrics.cli.commands import app

        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return app(list(arguments) or ["--help"], prog_name="corrmetrics", standalone_mode=False) or 0
    except Exception as error:
        is_usage_error = hasattr(error, "format_message")  # Click's exceptions move between Typer's versions
        if not (is_usage_error or isinstance(error, USER_ERRORS)):
            raise
        if get_torchrun_rank():
            # torchrun terminates all ranks when one exits, so let rank 0 report an error that all ranks share.
            time.sleep(NONZERO_RANK_EXIT_DELAY_SECONDS)
        _print_message("error", _format_usage_error(error) if is_usage_error else _format_error(error))
        return 2 if is_usage_error else 1


def get_torchrun_rank() -> int | None:
    """Return the rank of this process, or None if torchrun did not start it."""
    return int(os.environ["RANK"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def format_flag(name: str) -> str:
    """Return the command-line flag of a Python argument: `--corr-a` for `corr_a`."""
    return "--" + name.replace("_", "-")


def _configure_process() -> None:
    # Idle OpenMP threads spin by default, which makes many small operations several times slower on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Garbage collection, while torch is imported and at exit, would take a third of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _format_usage_error(error: Any) -> str:
    command_path = error.ctx.command_path if getattr(error, "ctx", None) else "corrmetrics"
    return f"{error.format_message().rstrip('.')}. See `{command_path} --help`.".replace("?.", "?")


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}."
    return str(error) or type(error).__name__


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if not get_torchrun_rank():
        _print_message("warning", str(message))


def _print_message(severity: str, message: str) -> None:
    """Print one line to stderr, with Python argument names replaced by their command-line names."""
    for name, metavar in POSITIONAL_NAMES.items():
        message = message.replace(f"`{name}`", metavar)
    for name in OPTION_NAMES:
        message = message.replace(f"`{name}`", format_flag(name))
        message = re.sub(rf"""`?\b{name}=["'](\w+)["']`?""", rf"{format_flag(name)} \1", message)
    print(f"corrmetrics: {severity}: {' '.join(message.split())}", file=sys.stderr, flush=True)
