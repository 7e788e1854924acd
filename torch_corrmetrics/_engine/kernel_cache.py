"""The directory of compiled kernels, and the record of each kernel variant that the dispatcher keeps beside them.

Nothing here imports a compiler, because the dispatcher reads these records to decide whether to import one.
"""

import hashlib
import json
import os
import sys
import uuid
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib import metadata
from pathlib import Path

# Lost time is written in steps of this size, so that a loop of small calls does not write a file per call.
_SAVE_INTERVAL_SECONDS = 0.02
_PACKAGE_DIRECTORY = Path(__file__).parents[1]

is_compilation_allowed: ContextVar[bool] = ContextVar("is_compilation_allowed", default=True)


class KernelNotCachedError(Exception):
    """A kernel is missing from the cache, and compilation is not allowed."""


@contextmanager
def set_compilation_allowed(is_allowed: bool) -> Iterator[None]:
    """While compilation is not allowed, a numba kernel that is not cached raises `KernelNotCachedError`."""
    token = is_compilation_allowed.set(is_allowed)
    try:
        yield
    finally:
        is_compilation_allowed.reset(token)


class KernelRecord:
    """Whether one kernel variant is compiled, and how much time running without it has cost.

    Attributes:
        is_compiled: whether any process has compiled the variant.
        is_loaded: whether this process has run it.
        total_lost_seconds: the time lost by all processes since it was last compiled.
        process_lost_seconds: the time lost by this process.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unsaved_seconds = 0.0
        self.is_compiled = False
        self.is_loaded = False
        self.total_lost_seconds = 0.0
        self.process_lost_seconds = 0.0
        self._load()

    def add_lost_time(self, seconds: float) -> None:
        """Record that a job took `seconds` longer because it did not use the kernel."""
        self.process_lost_seconds += seconds
        self.total_lost_seconds += seconds
        self._unsaved_seconds += seconds
        if self._unsaved_seconds >= _SAVE_INTERVAL_SECONDS:
            self._load()  # other processes add to the same file
            self._save()

    def mark_compiled(self) -> None:
        """Record that the variant is in the cache, and reset the lost time."""
        self.is_compiled = True
        self.total_lost_seconds = 0.0
        self._save()

    def _load(self) -> None:
        with suppress(OSError, ValueError, TypeError):  # a missing or damaged file is an empty record
            is_compiled, saved_seconds = json.loads(self._path.read_bytes())
            self.total_lost_seconds = max(self.total_lost_seconds, saved_seconds + self._unsaved_seconds)
            self.is_compiled = self.is_compiled or is_compiled

    def _save(self) -> None:
        self._unsaved_seconds = 0.0
        write_cache_file(self._path, json.dumps([self.is_compiled, self.total_lost_seconds]).encode())


@cache
def get_kernel_record(backend: str, operation: str, variant: Hashable) -> KernelRecord:
    """Return the record of a variant of an operation's kernels. `repr(variant)` must be the same in every process."""
    description = repr((_get_versions(), operation, variant))
    digest = hashlib.sha256(description.encode()).hexdigest()[:16]
    operation_name = operation.rpartition(".")[2]
    return KernelRecord(get_cache_directory(backend) / f"{operation_name}-{digest}.json")


def get_cache_directory(backend: str) -> Path:
    """Return our directory inside the cache of a backend's compiler. It may not exist, or be read-only."""
    home = Path(os.path.expanduser("~"))  # unlike `Path.home`, this does not raise for a user without a home
    if backend == "triton":
        default = Path(os.environ.get("TRITON_HOME") or home) / ".triton" / "cache"
        root = os.environ.get("TRITON_CACHE_DIR") or default
    elif backend == "keops":
        root = os.environ.get("KEOPS_CACHE_FOLDER") or home / ".cache"
    else:
        package_cache = _PACKAGE_DIRECTORY / "__pycache__"
        # A read-only installation may hold kernels, as after `corrmetrics compile` in a container image.
        is_usable = os.access(_PACKAGE_DIRECTORY, os.W_OK) or (package_cache / "torch_corrmetrics").is_dir()
        default = package_cache if is_usable else Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
        root = os.environ.get("NUMBA_CACHE_DIR") or default
    return Path(root) / "torch_corrmetrics" / backend


def write_cache_file(path: Path, content: bytes) -> None:
    """Replace a file atomically. A failure is ignored: an unwritable cache only costs the next process a compile."""
    temporary_path = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    except OSError:
        with suppress(OSError):
            temporary_path.unlink()


@cache
def _get_versions() -> list[str]:
    """Return the versions whose change invalidates the compiled kernels."""
    versions = [sys.implementation.cache_tag]
    for package in ("torch-corrmetrics", "numba", "triton"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(metadata.version(package))
    return versions
