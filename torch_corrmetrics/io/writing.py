"""Atomic replacement of output files."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch_corrmetrics.io.paths import PathLike


@contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path with the same file name, and rename it to `path` if the block succeeds.

    A failed write leaves an existing file unchanged, and its `OSError` names `path`. Symbolic links are followed, and
    the permissions of an existing file are kept. A device or pipe, such as /dev/stdout, is written directly.
    """
    path = Path(path)
    try:
        if path.exists() and not path.is_file():
            yield path
            return
        destination = path.resolve()
        with tempfile.TemporaryDirectory(prefix=".corrmetrics-", dir=destination.parent) as directory:
            temporary_path = Path(directory, path.name)
            yield temporary_path
            if destination.exists():
                shutil.copymode(destination, temporary_path)
            os.replace(temporary_path, destination)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
