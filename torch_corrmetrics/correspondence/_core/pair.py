"""The argument of `score_pair`."""

from typing import Any

import torch
from torch import Tensor

from torch_corrmetrics._metric.inputs import Array, as_indices, check_choice, get_choices
from torch_corrmetrics.correspondence._core.batch import Batch
from torch_corrmetrics.correspondence._core.batch_ops import get_pair
from torch_corrmetrics.correspondence._core.names import Distance, Missing, Normalize, Symmetry


class Pair:
    """One pair of a batch.

    Each input of `update` is a read-only attribute, without batch axis or padding, or None if it was not given. Indices
    are int64, shapes are `Shape`s, and `n_a` and `n_b` are the vertex counts. The quantities below are computed on
    first use, once for all the metrics of an evaluator.
    """

    def __init__(self, batch: Batch, position: int) -> None:
        self._batch = batch
        self._pair_index = position

    def __getattr__(self, name: str) -> Any:
        batch = self._batch
        if name not in batch.descriptions:
            raise AttributeError(f"A pair has no `{name}`. Its inputs are {', '.join(batch.descriptions)}.")
        kind = batch.descriptions[name].kind
        if kind == "count":
            return batch.get_length(name, self._pair_index) if name in batch.sizes else None
        if name not in batch:
            return None
        if kind == "shape":
            return get_pair(batch.shapes(name), self._pair_index)
        if batch.axes[name] == ("m",):  # its padding is rows of −1, which do not count
            return self._select_counted(get_pair(batch.vectors[name], self._pair_index))
        if name == "dist_a":
            batch._get_geodesics()  # validates its values
        return batch.item(name, self._pair_index)

    @property
    def truth(self) -> tuple[Tensor, Tensor]:
        """The ground truth as `(corr_a, corr_b)`, however it was given, without the rows that hold a −1."""
        corr_a, corr_b, _ = self._batch._get_truth(slice(self._pair_index, self._pair_index + 1))
        return self._select_counted(corr_a[0]), self._select_counted(corr_b[0])

    @property
    def diameter(self) -> Tensor:
        """The largest finite geodesic distance on A."""
        return get_pair(self._batch._get_geodesics().diameter, self._pair_index)[0]

    def distance(self, i: Array | int, j: Array | int) -> Tensor:
        """Return geodesic distances on A from the vertices `i` to the vertices `j`, which broadcast. −1 gives inf."""
        geodesics = self._batch._get_geodesics()
        sources = as_indices("i", i).to(self._batch.device)
        targets = as_indices("j", j).to(self._batch.device)
        endpoints = torch.stack(torch.broadcast_tensors(sources, targets))
        invalid_indices = endpoints[(endpoints < -1) | (endpoints >= self.n_a)]
        if len(invalid_indices):
            raise ValueError(
                f"`i` and `j` must hold vertices of A, from 0 to {self.n_a - 1}, or −1, but hold "
                f"{invalid_indices[0].item()}."
            )
        distances = geodesics.measure_pair(self._pair_index, *endpoints.clamp(min=0).view(2, -1))
        return distances.view(endpoints.shape[1:]).masked_fill((endpoints < 0).any(0), torch.inf)

    def point_errors(
        self,
        normalize: Normalize = "diameter",
        *,
        distance: Distance = "geodesic",
        missing: Missing = "penalize",
        masked: bool = False,
        symmetry: Symmetry | None = None,
    ) -> Tensor:
        """Return the error at each row of the ground truth that counts; if `masked`, only inside `mask_a`."""
        check_choice("distance", distance, Distance)
        check_choice("missing", missing, Missing)
        check_choice("symmetry", symmetry, (*get_choices(Symmetry), None))
        scale = self._batch.scale(normalize, distance)
        errors = self._batch.errors(distance, missing=missing, masked=masked, symmetry=symmetry)
        values = errors.select_counted(errors.charged, self._pair_index)
        return values.clone() if scale is None else values / get_pair(scale, self._pair_index)

    def _select_counted(self, rows: Tensor) -> Tensor:
        _, _, is_counted = self._batch.truth
        return rows if is_counted is None else rows[get_pair(is_counted, self._pair_index)]
