"""Writers of test files."""

import h5py
import numpy as np
import scipy.sparse

TABLE = [[0.5, -1.25], [2.5, 3.5], [1e-3, 4.5], [7.5, 8.5]]
CSV = "0.5,-1.25\n2.5,3.5\n1e-3,4.5\n7.5,8.5\n"


def write_file(directory, content, name="file.csv"):
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def save_mat_v73(path, variables):
    """Write MATLAB's format 7.3: HDF5 after a header, with reversed axes. A dict becomes a struct."""
    with h5py.File(path, "w", userblock_size=512) as file:
        _write_variables(file, variables)
    with open(path, "r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def _write_variables(group, variables):
    for name, value in variables.items():
        class_name = "double"
        if isinstance(value, dict):
            class_name = "struct"
            _write_variables(group.create_group(name), value)
        elif isinstance(value, str):
            class_name = "char"
            group[name] = np.array([[ord(character)] for character in value], np.uint16)
        elif scipy.sparse.issparse(value):
            matrix = value.tocsc()
            group.create_group(name).update(data=matrix.data, ir=matrix.indices, jc=matrix.indptr)
            group[name].attrs["MATLAB_sparse"] = np.uint64(matrix.shape[0])
        else:
            group[name] = np.atleast_2d(value).T
        group[name].attrs["MATLAB_class"] = np.bytes_(class_name)
