"""Reading an array from a file in any supported format. No code in a file is executed."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from torch_corrmetrics.io.anndata_files import read_anndata
from torch_corrmetrics.io.archives import open_mat, open_npz, open_pt
from torch_corrmetrics.io.columns import FileRows, ReadOptions, select_data_columns
from torch_corrmetrics.io.errors import check_memory, format_names, translate_read_errors
from torch_corrmetrics.io.matrix_market import read_matrix_market
from torch_corrmetrics.io.parquet import read_parquet
from torch_corrmetrics.io.paths import PathLike, get_format, split_file_key
from torch_corrmetrics.io.tables import read_table

ARCHIVE_OPENERS = {".npz": open_npz, ".mat": open_mat, ".pt": open_pt, ".pth": open_pt}
DEFAULT_OPTIONS = ReadOptions()


def read_rows(path: PathLike, options: ReadOptions = DEFAULT_OPTIONS) -> FileRows:
    """Read a dense array, a sparse CSR array, or the data columns of a table as a 2-D array.

    Args:
        path: the file. `FILE:KEY` selects one of several arrays, and `FILE:a,b,c` selects columns of a table.
        options: how to interpret the columns of a table.
    """
    file, key = split_file_key(path)
    file_format = get_format(file)
    is_labels = options.content == "labels"
    if file_format in ARCHIVE_OPENERS:
        return FileRows(Archive(file).read(key, allow_text=is_labels))
    with translate_read_errors(file):
        if file_format in (".npy", ".mtx") and key is not None:
            raise ValueError(f"it contains one unnamed array, so it has no {key!r}")
        if file_format == ".npy":
            rows = FileRows(_read_npy(file))
        elif file_format == ".mtx":
            rows = FileRows(read_matrix_market(file))
        elif file_format in (".h5ad", ".zarr"):
            rows = read_anndata(file, key, options)
        elif file_format == ".parquet":
            rows = read_parquet(file, key, options)
        else:
            rows = select_data_columns(read_table(file, is_labels), key, f"{file}:", options)
        return rows._replace(values=_validate_array(rows.values, allow_text=is_labels))


class Archive:
    """A file of named arrays. Its table of contents is read once, because it may have thousands of entries."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        with translate_read_errors(path):
            self.names, self._load_array = ARCHIVE_OPENERS[get_format(self.path)](self.path)
        self._name_set = set(self.names)

    def read(self, key: str | None = None, allow_text: bool = False) -> Any:
        """Return the array `key`, or the only array if `key` is None."""
        if key is None and len(self.names) == 1:
            key = self.names[0]
        if key is None or key not in self._name_set:
            problem = f"contains {len(self.names)} arrays" if key is None else f"has no array {key!r}"
            message = (
                f"{self.path} {problem}. Select one as {self.path.name}:NAME, among: {format_names(self.names, 20)}."
            )
            if key is not None and get_format(self.path) == ".mat":
                message += " MATLAB objects, such as string and table, cannot be read: save a matrix or a cellstr."
            raise ValueError(message)
        with translate_read_errors(self.path):
            return _validate_array(self._load_array(key), allow_text)


def _read_npy(file: Path) -> np.ndarray:
    check_memory(file.stat().st_size)
    with file.open("rb") as stream:
        return np.lib.format.read_array(stream, allow_pickle=False)


def _validate_array(array: Any, allow_text: bool) -> Any:
    """Check the type and dtype, and convert a sparse array to CSR."""
    if scipy.sparse.issparse(array):
        if array.format in ("csr", "csc", "bsr"):  # an out-of-range index would crash compiled code
            array.check_format(full_check=True)
        check_memory(8 * array.shape[0])  # the row offsets
        array = scipy.sparse.csr_array(array)
    elif not isinstance(array, np.ndarray):
        raise ValueError(f"expected an array of real numbers, but got a {type(array).__name__}")
    if array.dtype.kind not in ("biufOSUT" if allow_text else "biuf"):
        raise ValueError(f"expected an array of real numbers, but got the dtype {array.dtype}")
    return array
