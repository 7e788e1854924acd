"""Imports optional dependencies."""

import importlib
import sys
from types import ModuleType

_EXTRAS_WITHOUT_PYTHON_3_15 = ("files", "mesh")  # h5py, potpourri3d and robust-laplacian have no build for it


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an error that names the `extra` that provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = (
            f"This needs {module}, which is not installed. Install torch-corrmetrics with its '{extra}' extra: "
            f'pip install ".[{extra}]" in a clone.'
        )
        if extra in _EXTRAS_WITHOUT_PYTHON_3_15 and sys.version_info >= (3, 15):
            message += f" That extra needs Python 3.14, but {module.partition('.')[0]} may install on its own."
        raise ModuleNotFoundError(message, name=module) from error
