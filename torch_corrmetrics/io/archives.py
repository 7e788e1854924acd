"""Readers of the formats that contain several named arrays: .npz, .mat and .pt."""

import math
import os
import pickle
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import scipy.sparse
import torch

from torch_corrmetrics._extras import import_optional
from torch_corrmetrics.io.errors import check_memory

type OpenArchive = tuple[list[str], Callable[[str], Any]]  # the array names, and a function that loads one array

MATLAB_HDF5_VERSION = 2  # as `matfile_version` reports the format 7.3


def open_npz(path: Path) -> OpenArchive:
    """Open NumPy's archive of arrays, or the single matrix of `scipy.sparse.save_npz`. Nothing is unpickled."""
    archive: Any = np.lib.npyio.NpzFile(path, allow_pickle=False)  # type: ignore[arg-type]  # it also takes a path
    byte_counts = {member.filename.removesuffix(".npy"): member.file_size for member in archive.zip.infolist()}

    def load_array(name: str) -> Any:
        check_memory(byte_counts[name])
        return archive[name]

    def load_sparse_matrix(name: str) -> Any:
        check_memory(sum(byte_counts.values()))
        return scipy.sparse.load_npz(path)

    if {"format", "shape", "data"} <= set(archive.files) and load_array("format").dtype.kind in "SU":
        return ["matrix"], load_sparse_matrix
    return list(archive.files), load_array


def open_mat(path: Path) -> OpenArchive:
    """Open a MATLAB file of any version."""
    from scipy.io.matlab import MatReadError, loadmat, matfile_version

    with path.open("rb") as stream:
        try:
            if matfile_version(stream)[0] == MATLAB_HDF5_VERSION:
                file = import_optional("h5py", "files").File(path)
                return [name for name in file if not name.startswith("#")], partial(_load_hdf5_variable, file)
            byte_counts = _get_mat_variable_sizes(stream)
        except (MatReadError, IndexError, TypeError) as error:
            raise ValueError(f"it is corrupt, or not a MATLAB file ({error})") from None
    cache: dict[str, Any] = {}

    def load_variable(name: str) -> Any:
        if name not in cache:
            # Each `loadmat` call scans the file, so the second request loads all variables.
            names = list(byte_counts) if cache else [name]
            check_memory(sum(byte_counts.get(variable_name, 0) for variable_name in names))
            cache.update(loadmat(os.fspath(path), variable_names=names, spmatrix=False))
        return cache[name]

    return list(byte_counts), load_variable


def open_pt(path: Path) -> OpenArchive:
    """Open a tensor, or a dict of tensors, that `torch.save` wrote."""
    check_memory(path.stat().st_size)
    with path.open("rb") as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Validating sparse tensor invariants")  # the validation is intended
        try:
            content = torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError("it is corrupt, or contains objects other than tensors, which could run code") from None
        except Exception as error:  # torch has no specific exception for a corrupt file
            raise ValueError(f"it is corrupt, or not a PyTorch file ({type(error).__name__})") from None
    entries = content if isinstance(content, Mapping) else {"tensor": content}
    tensors = {str(name): value for name, value in entries.items() if isinstance(value, torch.Tensor)}
    if not tensors:
        raise ValueError(f"expected a tensor or a dict of tensors, but got a {type(content).__name__} without any")
    return list(tensors), lambda name: _convert_tensor(tensors[name])


def _get_mat_variable_sizes(stream: BinaryIO) -> dict[str, int]:
    """Return a lower bound of each variable's size in bytes. MATLAB objects (`string`, `table`) are left out."""
    from scipy.io.matlab import varmats_from_mat, whosmat

    try:
        variables = whosmat(stream)
    except TypeError:  # `whosmat` fails on an object, which has no shape, so list the variables separately
        variables = []
        for _, variable_stream in varmats_from_mat(stream):
            with suppress(TypeError):
                variables += whosmat(variable_stream)
    byte_counts = {}
    for name, shape, class_name in variables:
        is_numeric = class_name.startswith(("double", "single", "int", "uint"))  # other classes may be sparse
        if name != "__function_workspace__":  # the storage of the objects
            byte_counts[name] = math.prod(shape) * np.dtype(class_name).itemsize if is_numeric else 0
    return byte_counts


def _load_hdf5_variable(file: Any, name: str) -> Any:
    """Version 7.3 is HDF5 with reversed axes. It stores text, and the shape of an empty array, as numbers."""
    variable = file[name]
    class_name = np.asarray(variable.attrs.get("MATLAB_class", "double")).astype(str).item()
    if not class_name.startswith(("double", "single", "int", "uint", "logical")) or variable.attrs.get("MATLAB_empty"):
        raise ValueError(f"expected real numbers, but {name} is empty or of the class {class_name}")
    if "MATLAB_sparse" not in variable.attrs:
        check_memory(variable.nbytes)
        return variable[()].T
    check_memory(sum(dataset.nbytes for dataset in variable.values()))
    values = np.asarray(variable.get("data", ()))
    row_indices = np.asarray(variable.get("ir", ()))
    column_offsets = np.asarray(variable.get("jc", ()))
    shape = (int(variable.attrs["MATLAB_sparse"]), len(column_offsets) - 1)
    return scipy.sparse.csc_array((values, row_indices, column_offsets), shape=shape)


def _convert_tensor(tensor: torch.Tensor) -> Any:
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        values = entries.values().double().numpy(force=True)
        return scipy.sparse.coo_array((values, tuple(entries.indices().numpy())), shape=tuple(tensor.shape))
    if tensor.is_floating_point() and tensor.itemsize < 4:
        # NumPy has no bfloat16. Use float16 if it is exact, so that `convert_to_integers` rejects rounded indices.
        half_tensor = tensor.half()
        tensor = half_tensor if torch.equal(half_tensor.float(), tensor.float()) else tensor.float()
    return tensor.numpy(force=True)
