"""An adaptive histogram of distances, fine enough that the rank of a bin can replace the rank of a distance.

The bins are the leaves of a tree. A node splits a range of bit patterns into equal bins, with an underflow and an
overflow bin. A bin with many distances becomes a node, until it has few or holds one value. For most data the root is
the only node.

Let p be the fraction of the pairs in a bin. If the other distance varies randomly within the bins, one rank per bin
changes Spearman's correlation by about √Σp⁴ at most. The tree is fitted to a sample, and then checked with the counts
of all pairs.

If the other distance instead follows the order within thousands of bins, as it can for near-duplicate rows, the errors
add up to as much as Σp². A second sample measures that part to about 2e-7.
"""

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.all_pairs.ranks import (
    ROUNDING_BITS,
    compute_group_ranks,
    compute_mean_ranks,
    compute_sort_keys,
)
from torch_corrmetrics._engine.sorting import sort_rows
from torch_corrmetrics._engine.space import Space

_TOLERANCE = 1.5e-6  # of √Σp⁴
_BINS_PER_LEVEL = 2**17
_MIN_BINS_PER_NODE = 16
_MAX_SHIFT = 52  # a wider bin could overflow int64
_TAIL_FRACTION = 2**-12  # of the sample, in the underflow bin and in the overflow bin of the root
_MIN_FRACTION_TO_SPLIT = 2**-14
_INFINITY_BITS = 0x7FF0000000000000


class Bins:
    """A tree of bins, fitted on the CPU to a sample of the distances of a space.

    Attributes:
        nodes: `[node_count, 4]` of base, shift, first bin and last bin; the root comes first. In a node, a distance
            with the given bits belongs to the bin `clamp(first + 1 + ((bits − base) >> shift), first, last)`.
        children: for each bin, the node that splits it, or 0 for a leaf.
        depth: the number of levels below the root.
        max_leaf_fraction: the largest fraction of the sample in one leaf.
    """

    def __init__(self, sample: Tensor, space: Space) -> None:
        self._noise_bits = space.noise_bits
        self.nodes = np.empty((0, 4), np.int64)
        self.children = np.zeros(1, np.int32)
        self.depth = -1
        # The range of sort keys of each bin. Bin 0 covers all keys, and is the parent of the root.
        self._min_keys = np.zeros(1, np.int64)
        self._max_keys = np.full(1, _INFINITY_BITS >> self._noise_bits)

        sample = sort_rows(sample)
        keys = compute_sort_keys(sample, self._noise_bits).numpy()
        # The bits of 0 are far from those of any other distance, so the range of a node excludes zeros.
        first_nonzero = min(int(keys.searchsorted(1)), len(keys) - 1)
        tail_count = int(_TAIL_FRACTION * (len(keys) - first_nonzero))
        low = keys[[first_nonzero + tail_count]]
        high = keys[[-1 - tail_count]]
        # A sample of shortest paths from a few sources underestimates the longest.
        margin = np.minimum((high - low) // 8, self._max_keys - high)
        self._split_bins(np.zeros(1, np.int64), low, high + margin)

        while True:
            sample_leaves = self.find_leaves(sample).numpy()
            starts = np.flatnonzero(np.diff(sample_leaves, prepend=-1))
            leaves = sample_leaves[starts]
            counts = np.diff(starts, append=len(keys))
            # The falling factorial is an unbiased estimate of (n·p)⁴. A bin of one key has no error.
            fourth_powers = counts.astype(float) * (counts - 1) * (counts - 2) * (counts - 3)
            fourth_powers *= self._min_keys[leaves] < self._max_keys[leaves]
            if np.sqrt(fourth_powers.sum()) <= _TOLERANCE / 2 * len(keys) ** 2:
                break
            should_split = fourth_powers > 0
            last_indices = (starts + counts - 1)[should_split]
            first_indices = np.maximum(starts[should_split], np.minimum(first_nonzero, last_indices))
            self._split_bins(leaves[should_split], keys[first_indices], keys[last_indices], counts[should_split])
        self.max_leaf_fraction = float(counts.max() / len(keys))

    def __len__(self) -> int:
        return len(self.children)

    @property
    def needs_exact_distances(self) -> bool:
        """Whether some bins are narrower than the rounding error of a distance. A zero is always exact."""
        bases = self.nodes[:, 0]
        shifts = self.nodes[:, 1]
        return bool(((shifts < ROUNDING_BITS) & (bases > 0)).any())

    def get_tables(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return `nodes` and `children` on `device`."""
        return torch.from_numpy(self.nodes).to(device), torch.from_numpy(self.children).to(device)

    def find_leaves(self, distances: Tensor) -> Tensor:
        """Return the leaf of each distance in a flat tensor."""
        return find_leaves(distances, *self.get_tables(distances.device), self.depth)

    def refine(self, counts: Tensor) -> bool:
        """Split the fullest bins if the `counts` of all pairs exceed the tolerance. Return whether any was split."""
        fractions = (counts.double() / counts.sum()).numpy()
        rank_variance = 1 - (fractions * fractions * fractions).sum()  # relative to the variance without ties
        may_mix_keys = (self._min_keys < self._max_keys) & (counts.numpy() > 1)
        fractions = fractions * may_mix_keys
        if np.sqrt(np.square(fractions * fractions).sum()) <= _TOLERANCE * rank_variance or not fractions.any():
            return False
        threshold = min(_MIN_FRACTION_TO_SPLIT * max(rank_variance, fractions.sum()), fractions.max())
        bins = np.flatnonzero(fractions >= threshold)
        self._split_bins(bins, self._min_keys[bins], self._max_keys[bins], fractions[bins])
        return True

    def compute_ranks(self, counts: Tensor) -> Tensor:
        """Return the float32 mean rank of each bin, scaled to ±1/2."""
        order = torch.from_numpy(self._min_keys.argsort(kind="stable"))
        sorted_ranks = compute_group_ranks(counts[order]).float()
        return torch.empty_like(sorted_ranks).scatter_(0, order, sorted_ranks)

    def estimate_within_bin_covariance(self, sample: Tensor, other_ranks: Tensor) -> float:
        """Return what the order within the bins adds to the covariance of the ranks; 0 below 5 standard errors.

        Args:
            sample: distances to which the tree was not fitted.
            other_ranks: the ranks of the same pairs in the other distance.
        """
        if not len(sample):
            return 0.0
        exact_ranks = compute_mean_ranks(compute_sort_keys(sample, self._noise_bits))
        bin_ranks = compute_mean_ranks(torch.from_numpy(self._min_keys)[self.find_leaves(sample)])
        rank_errors = (exact_ranks - bin_ranks).numpy()
        total = (rank_errors * other_ranks.numpy()).sum()
        standard_error = np.sqrt(np.square(rank_errors).sum() / 12)
        return float(total / len(sample)) if abs(total) > 5 * standard_error else 0.0

    def _split_bins(
        self, parents: np.ndarray, low: np.ndarray, high: np.ndarray, weights: np.ndarray | None = None
    ) -> None:
        """Add a node for each of `parents`, over the keys from `low` to `high`, with a bin count set by its weight."""
        weight_fractions = 1 if weights is None else weights / weights.sum()
        max_bin_counts = np.maximum(_BINS_PER_LEVEL * weight_fractions, _MIN_BINS_PER_NODE)
        shifts = np.frexp((high - low) / max_bin_counts)[1].clip(0, _MAX_SHIFT).astype(np.int64)
        bin_counts = ((high - low) >> shifts) + 3  # with the underflow and the overflow bin
        offsets = bin_counts.cumsum() - bin_counts  # of each node, among the new bins
        first_bins = len(self) + offsets
        bases = (low << self._noise_bits) - (1 << self._noise_bits) // 2
        new_nodes = np.stack([bases, shifts + self._noise_bits, first_bins, first_bins + bin_counts - 1], 1)
        self.children[parents] = len(self.nodes) + np.arange(len(parents))
        self.nodes = np.concatenate([self.nodes, new_nodes])

        positions = np.arange(bin_counts.sum()) - (offsets + 1).repeat(bin_counts)  # −1 for an underflow bin
        max_key_offsets = (self._max_keys[parents] - low + 1).repeat(bin_counts)
        min_keys = low.repeat(bin_counts) + np.minimum(positions << shifts.repeat(bin_counts), max_key_offsets)
        min_keys[offsets] = self._min_keys[parents]
        max_keys = np.append(min_keys[1:] - 1, 0)
        max_keys[offsets + bin_counts - 1] = self._max_keys[parents]
        self._min_keys = np.append(self._min_keys, min_keys)
        self._max_keys = np.append(self._max_keys, max_keys)
        self.children = np.append(self.children, np.zeros(len(min_keys), np.int32))
        self.depth += 1


def find_leaves(distances: Tensor, nodes: Tensor, children: Tensor, depth: int, out: Tensor | None = None) -> Tensor:
    """Return the int64 leaf of each distance in a flat tensor, given the attributes of `Bins` on its device."""
    bits = distances.view(torch.int64)
    leaves = _find_bins(bits, nodes[0], out)
    for _ in range(depth):
        child_nodes = children.index_select(0, leaves)
        indices = child_nodes.nonzero()[:, 0]
        leaves[indices] = _find_bins(bits[indices], nodes.index_select(0, child_nodes[indices]))
    return leaves


def _find_bins(bits: Tensor, nodes: Tensor, out: Tensor | None = None) -> Tensor:
    base, shift, first, last = nodes.unbind(-1)
    positions = torch.sub(bits, base, out=out).bitwise_right_shift_(shift)
    return positions.clamp_(max=last - first - 1).clamp_(min=-1).add_(first + 1)
