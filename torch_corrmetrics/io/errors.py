"""Error reporting and the size limit that all readers share."""

import csv
import lzma
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from torch_corrmetrics._engine.memory import get_free_bytes
from torch_corrmetrics.io.paths import ARRAY_FORMATS, PathLike, get_format

GIB = 2**30
MAX_UNCHECKED_BYTES = 2**26  # smaller allocations do not query the free memory
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".vts", ".map", ".off", ".obj", ".ply", "")
UNSUPPORTED_TEXT_SUFFIXES = (".json", ".jsonl", ".xml", ".html", ".yaml", ".yml", ".arff")
# What the parsing libraries raise for invalid file content.
CONTENT_ERRORS = (
    ValueError,
    KeyError,
    OverflowError,
    EOFError,
    OSError,
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)


def fits_in_memory(byte_count: int) -> bool:
    """Whether an allocation fits in the free memory of the host."""
    return byte_count <= MAX_UNCHECKED_BYTES or byte_count <= get_free_bytes(torch.device("cpu"))


def check_memory(byte_count: int) -> None:
    """Raise `MemoryError` before allocating more than the free memory. `translate_read_errors` adds the file name."""
    if not fits_in_memory(byte_count):
        raise MemoryError(f"reading it needs at least {byte_count / GIB:,.2f} GiB")


@contextmanager
def translate_read_errors(path: PathLike) -> Iterator[None]:
    """Re-raise errors about the file's content as `ValueError`, and about its size as `MemoryError`, with its name."""
    try:
        if get_format(Path(path)) in UNSUPPORTED_TEXT_SUFFIXES:
            raise ValueError(_describe_unsupported_format(path))
        yield
    except UnicodeDecodeError:
        if get_format(Path(path)) in (*TEXT_SUFFIXES, *ARRAY_FORMATS):
            raise ValueError(f"Cannot read {path}: it is not UTF-8 text. Save it as UTF-8.") from None
        raise ValueError(f"Cannot read {path}: {_describe_unsupported_format(path)}.") from None
    except MemoryError as error:
        cause = str(error) or "it is too large"
        limit = get_free_bytes(torch.device("cpu")) / GIB
        raise MemoryError(f"Cannot read {path}: {cause}. The limit is the free memory, {limit:,.2f} GiB.") from None
    except CONTENT_ERRORS as error:
        if isinstance(error, OSError) and error.errno is not None:  # a file system error, which has the file name
            raise
        raise ValueError(f"Cannot read {path}: {str(error).strip().rstrip('.')}.") from None


def format_names(names: Sequence[str], max_count: int = 12) -> str:
    """Join the names with commas. If there are more than `max_count`, keep only the first and last ones."""
    if len(names) > max_count:
        names = [*names[: max(max_count - 4, 1)], "...", *names[-2:]]
    return ", ".join(names)


def _describe_unsupported_format(path: PathLike) -> str:
    return (
        f"the format {get_format(Path(path))} is not supported. "
        f"Save it as a table in .csv, or as one of {', '.join(ARRAY_FORMATS)}"
    )
