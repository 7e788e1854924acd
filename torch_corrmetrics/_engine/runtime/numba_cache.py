"""The disk cache of the numba kernels.

numba's own cache tracks only the file that defines a kernel, so it would serve stale code after a change to an inlined
function or a constant from another file. It also keeps an index apart from the code, which a failed or concurrent write
leaves pointing at the wrong code. Here each compiled signature is one file, named by a digest of its dependencies.
"""

import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
import numpy as np
from numba.core import caching, compiler, serialize

from torch_corrmetrics._engine import kernel_cache

_CONSTANT_TYPES = (int, float, str, tuple, np.generic, np.ndarray)


class KernelCache(caching.NullCache):
    """The cache of one kernel. numba calls `load_overload` before each compile, and `save_overload` after."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"
        self._source_digest = _compute_source_digest(function.__module__)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        target_context.refresh()
        path = self._get_path(signature, target_context.codegen())
        try:
            payload = pickle.loads(path.read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):  # missing, or truncated by a crash
            if kernel_cache.is_compilation_allowed.get():
                return None
            raise kernel_cache.KernelNotCachedError(self._name) from None
        return compiler.CompileResult._rebuild(target_context, *payload)

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        # Code that embeds a pointer is valid only in this process.
        if not compile_result.library.has_dynamic_globals:
            path = self._get_path(signature, compile_result.codegen)
            kernel_cache.write_cache_file(path, serialize.dumps(compile_result._reduce()))

    def _get_path(self, signature: Any, codegen: Any) -> Path:
        cpu_description = codegen.magic_tuple()
        versions = (numba.__version__, np.__version__, sys.implementation.cache_tag)
        description = repr((self._source_digest, str(signature), cpu_description, versions))
        digest = hashlib.sha256(description.encode()).hexdigest()[:32]
        return kernel_cache.get_cache_directory("cpu") / f"{self._name}-{digest}.nbc"


@cache
def _compute_source_digest(module_name: str) -> str:
    """Hash the source and constants of a module, and of every module of its package that numba may compile into it."""
    digest = hashlib.sha256()
    packages = {__name__.partition(".")[0], module_name.partition(".")[0]}
    modules = [sys.modules[module_name]]
    for module in modules:  # the loop appends the dependencies that it finds
        digest.update(_read_source(module))
        for name, value in vars(module).items():
            if name.isupper() and isinstance(value, _CONSTANT_TYPES):
                constant = value.tolist() if isinstance(value, np.ndarray) else value
                digest.update(repr(constant).encode())
            dependency = value if inspect.ismodule(value) else sys.modules.get(getattr(value, "__module__", ""))
            if dependency is None or dependency in modules or dependency.__name__.partition(".")[0] not in packages:
                continue
            # A package's attributes include the submodules imported so far, which must not change the digest.
            if dependency.__name__ == f"{module.__name__}.{name}":
                continue
            # Kernels read an imported module's constants and a named tuple's fields, and inline compiled functions.
            if value is dependency or hasattr(value, "_fields") or b"numba" in _read_source(dependency):
                modules.append(dependency)
    return digest.hexdigest()


@cache
def _read_source(module: ModuleType) -> bytes:
    return Path(module.__file__ or "").read_bytes()
