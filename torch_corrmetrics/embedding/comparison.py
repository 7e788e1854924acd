"""Scoring several embeddings of one dataset."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from torch_corrmetrics._distributed.communicator import LOCAL_COMMUNICATOR, Communicator
from torch_corrmetrics._metric.base import GatheredState
from torch_corrmetrics._metric.gathering import gather_rows
from torch_corrmetrics._metric.inputs import Array, check_choice, find_device
from torch_corrmetrics._metric.torch_modes import disable_torch_modes
from torch_corrmetrics.embedding._core.options import EvaluatorOptions
from torch_corrmetrics.embedding._core.samples import Samples, search_embeddings_together
from torch_corrmetrics.embedding.evaluator import EmbeddingEvaluator, Metrics


class CandidateResult(NamedTuple):
    """The results of one embedding. Both dicts have the same keys, unless the errors were not requested."""

    scores: dict[str, Any]
    standard_errors: dict[str, Any]


def compare_embeddings[Name: Hashable](
    x_high: Array | None,
    embeddings: Mapping[Name, Array],
    metrics: Metrics | None = None,
    *,
    labels: Array | None = None,
    batch_labels: Array | None = None,
    is_reference: Array | None = None,
    index: Array | None = None,
    standard_errors: bool = False,
    **options: Unpack[EvaluatorOptions],
) -> dict[Name, dict[str, Any]]:
    """The scores of several embeddings, with one neighbour search of the data for all of them.

    Args:
        x_high: `[n, ...]`, the data, dense or sparse; or None if no metric needs them.
        embeddings: the candidates by name, each `[n, d]` with a `d` of its own.
        metrics: metrics or their names, as for `EmbeddingEvaluator`.
        labels: `[n]`, each sample's class, of any hashable type.
        batch_labels: `[n]`, each sample's batch, likewise.
        is_reference: `[n]` flags, for `KNNAccuracy` and `RetrievalAccuracy`.
        index: `[n]`, the samples' ids.
        standard_errors: add the error that `n_queries` causes in each score, under the key `<key>_standard_error`.
        options: such as `k`, `metric` and `n_queries`. `EmbeddingEvaluator` forwards them.

    Returns:
        `{name: {key: float}}`, ready for a data frame, with the values of `evaluate_embedding`. Curves and values per
        sample stay tensors.

    Example:
        >>> compare_embeddings([0, 1, 3, 7], {"a": [0, 5, 6, 20], "b": [0, 2, 5, 9]}, ["trustworthiness"], k=1)
        {'a': {'trustworthiness': 0.875}, 'b': {'trustworthiness': 1.0}}
    """
    if options.get("key") is not None:
        raise TypeError("compare_embeddings returns every key, so it takes no `key`.")
    check_choice("standard_errors", standard_errors, (True, False))
    results = score_candidates(
        x_high,
        embeddings,
        metrics,
        labels=labels,
        batch_labels=batch_labels,
        is_reference=is_reference,
        index=index,
        with_errors=standard_errors,
        **options,
    )
    return {name: _format_result(result) for name, result in results.items()}


def _format_result(result: CandidateResult) -> dict[str, Any]:
    values = result.scores | {f"{key}_standard_error": error for key, error in result.standard_errors.items()}
    return {
        key: value.item() if isinstance(value, Tensor) and not value.ndim else value for key, value in values.items()
    }


@disable_torch_modes
def score_candidates[Name: Hashable](
    x_high: Array | None,
    embeddings: Mapping[Name, Array],
    metrics: Metrics | None = None,
    *,
    labels: Array | None = None,
    batch_labels: Array | None = None,
    is_reference: Array | None = None,
    index: Array | None = None,
    with_errors: bool = True,
    communicator: Communicator = LOCAL_COMMUNICATOR,
    device: torch.device | None = None,
    **options: Any,
) -> dict[Name, CandidateResult]:
    """`compare_embeddings` with tensors as results. Every rank of `communicator` must pass all the rows."""
    if not isinstance(embeddings, Mapping) or not embeddings:
        raise TypeError(f"`embeddings` must be a dict of one or more arrays, but got {embeddings!r:.80}.")
    evaluator = EmbeddingEvaluator(metrics, **options, _is_function=True)  # type: ignore[call-arg]
    evaluator._device = device or find_device(x_high, embeddings, labels, batch_labels, is_reference, index)
    column_names = [f"embeddings[{name!r}]" for name in embeddings]
    inputs = {
        "x_high": x_high,
        **dict(zip(column_names, embeddings.values(), strict=True)),
        "labels": labels,
        "batch_labels": batch_labels,
        "is_reference": is_reference,
        "index": index,
    }
    columns, _ = gather_rows(evaluator, evaluator._convert_indexed_batch(inputs), LOCAL_COMMUNICATOR)
    samples_by_embedding: dict[Name, dict[str, Samples]] = {name: {} for name in embeddings}

    def search_all_embeddings(rows: GatheredState) -> dict[str, Any]:
        for group, all_samples in evaluator._create_sample_groups(rows, evaluator.metrics, column_names):
            search_embeddings_together(all_samples)
            for name, samples in zip(embeddings, all_samples, strict=True):
                samples_by_embedding[name] |= dict.fromkeys(group, samples)
        return {}

    if columns:
        evaluator._compute_result(search_all_embeddings, columns, communicator)
    results = {}
    for name in embeddings:
        compute_scores = partial(evaluator._compute_score, samples_by_member=samples_by_embedding.pop(name))
        compute_errors = partial(compute_scores, should_compute_errors=True)
        scores = evaluator._compute_result(compute_scores, columns, communicator)
        errors = evaluator._compute_result(compute_errors, columns, communicator) if with_errors else {}
        results[name] = CandidateResult(scores, errors)
    return results
