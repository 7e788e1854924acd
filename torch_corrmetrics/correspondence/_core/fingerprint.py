"""A signature of each pair's inputs, by which a sampler's duplicate is recognised without `index`.

A fingerprint depends only on the pair's inputs, not on its batch. Nothing here synchronizes with a device.
"""

import zlib
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_corrmetrics._engine.hashing import hash_integers
from torch_corrmetrics.correspondence._core.batch_ops import get_pair
from torch_corrmetrics.correspondence._core.validated_inputs import ValidatedInputs

FINGERPRINT_WIDTH = 32
SAMPLED_ROW_COUNT = 128


def compute_fingerprints(inputs: ValidatedInputs) -> Tensor:
    """Return `[batch, FINGERPRINT_WIDTH]`: the bits of a hash of the exact inputs, plus sketches of the others.

    A network's output varies slightly with the rest of its batch. A sketch then varies slightly too; a hash would not.
    """
    hashes = torch.zeros(inputs.size, dtype=torch.int64, device=inputs.device)
    sketches = torch.zeros(inputs.size, FINGERPRINT_WIDTH, dtype=torch.float64, device=inputs.device)
    for name in sorted(inputs.entries):
        kind = inputs.descriptions[name].kind
        pair_indices = range(inputs.count_distinct(name))
        if kind == "indices":  # padding becomes 0, which does not change the hash
            hashes += _hash_rows(name, inputs.vectors[name] + 1)
        elif kind == "mask":
            hashes += _hash_rows(name, inputs.get_true_overlap(name))
        elif kind == "shape" or name == "dist_a":
            pair_hashes = [_hash_geometry(inputs, name, pair_index) for pair_index in pair_indices]
            hashes += torch.cat(list(map(inputs.move_to_device, pair_hashes)))
        else:
            sketches += torch.stack([_compute_sketch(name, inputs.item(name, index)) for index in pair_indices])
    bit_positions = torch.arange(FINGERPRINT_WIDTH, 2 * FINGERPRINT_WIDTH, device=inputs.device)
    return sketches + (hash_integers(hashes).unsqueeze(1) >> bit_positions & 1)


def _hash_geometry(inputs: ValidatedInputs, name: str, pair_index: int) -> Tensor:
    """Hash a shape's vertices, or a grid of the entries of `dist_a`, on their own device."""
    vertex_count = inputs.get_length(inputs.axes[name][0], pair_index)
    if name == "dist_a":
        stride = max(vertex_count // FINGERPRINT_WIDTH, 1)
        values = inputs.item(name, pair_index)[::stride, ::stride]
    else:
        values = get_pair(inputs.entries[name], pair_index).vertices[:vertex_count]
    return _hash_rows(name, values.float().reshape(1, -1).contiguous().view(torch.int32))


def _hash_rows(name: str, integers: Tensor) -> Tensor:
    """Return an int64 for each row. Trailing zeros do not change it."""
    return (integers * _get_multipliers(name, integers.shape[1], integers.device)).sum(1)


def _compute_sketch(name: str, array: Tensor) -> Tensor:
    """Return random projections of `array`, bounded by an arctangent so that they cannot outweigh the hash."""
    if array.ndim > 1:
        rows = torch.arange(0, len(array), max(len(array) // SAMPLED_ROW_COUNT, 1), device=array.device)
        sample = array.index_select(0, rows).to_dense().flatten(1).double().nan_to_num_()
        array = sample @ _get_weights(name, sample.shape[1], array.device)
    terms = array.flatten() * _get_weights(name, array.numel(), array.device)
    return pad(terms, (0, -len(terms) % FINGERPRINT_WIDTH)).view(-1, FINGERPRINT_WIDTH).sum(0).atan_()


def _get_weights(name: str, count: int, device: torch.device) -> Tensor:
    return _get_multipliers(name, count, device).double() / 2**63


def _get_multipliers(name: str, count: int, device: torch.device) -> Tensor:
    """Return the first `count` values of a pseudo-random sequence of odd int64 that depends on the input's name."""
    return _generate_multipliers(name, 1 << count.bit_length(), device)[:count]


@lru_cache(maxsize=32)
def _generate_multipliers(name: str, count: int, device: torch.device) -> Tensor:
    return hash_integers(torch.arange(count, device=device) + (zlib.crc32(name.encode()) << 31)) | 1
