"""Padding, replicas and a missing `reset()` are told from data that only resemble them. No processes are needed."""

import pickle
from itertools import accumulate

import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler

import torch_corrmetrics as tcm
from tests.common.helpers import record_warnings
from tests.common.ranks import shard_by_batches, shard_by_rows
from torch_corrmetrics import functional as F
from torch_corrmetrics._distributed.row_comparison import Shard
from torch_corrmetrics._metric.gathering import remove_duplicates
from torch_corrmetrics._metric.update_log import derive_update_log

GENERATOR = torch.Generator().manual_seed(0)
X_HIGH = torch.randn(1200, 6, generator=GENERATOR)
X_LOW = torch.randn(1200, 2, generator=GENERATOR)
LOOP = torch.view_as_real(torch.exp(2j * torch.pi * torch.arange(1200) / 1200))  # smooth, and ends beside its start
METRIC = tcm.Trustworthiness()


def get_kept_ids(shards, noise=0.0, has_index=False, metric=METRIC, **inputs):
    """Return the sorted ids of the rows that remain of each rank's batches. `noise` perturbs the last input."""
    inputs = inputs or {"x_high": X_HIGH, "x_low": X_LOW}
    ids = torch.tensor([row for batches in shards for batch in batches for row in batch])
    columns = {name: values[ids] for name, values in inputs.items()}
    output = columns[list(inputs)[-1]]
    output *= 1 + noise * torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    columns["index" if has_index else "position"] = ids
    sizes = [[len(batch) for batch in batches] for batches in shards]
    starts = list(accumulate(map(sum, sizes), initial=0))
    descriptions = [
        Shard(rank, range(starts[rank], starts[rank + 1]), sizes[rank], sum(sizes[rank])) for rank in range(len(shards))
    ]
    samples = metric._get_samples(columns)
    restart_stops = [
        derive_update_log(shard.update_sizes, None if samples is None else samples[list(shard.rows)]).restart_stop
        for shard in descriptions
    ]
    kept, _ = remove_duplicates(metric, columns, descriptions, restart_stops)
    return sorted(kept["index" if has_index else "position"].tolist())


@pytest.fixture(autouse=True)
def forbid_warnings():
    with record_warnings() as caught:
        yield
    assert not [str(warning.message) for warning in caught]


@pytest.mark.parametrize("shard_count", [2, 3, 8])
@pytest.mark.parametrize("batch_size", [1, 4, 32])
def test_padding_and_replicas_are_found_at_any_size(shard_count, batch_size):
    for row_count in (1, 2, 3, 7, 24, 31, 33, 100):
        by_rows = shard_by_rows(row_count, shard_count, batch_size, shuffle=True)
        by_batches = shard_by_batches(row_count, shard_count, batch_size)
        sampler = BatchSampler(range(row_count), batch_size, drop_last=False)
        assert by_batches == [list(BatchSamplerShard(sampler, shard_count, rank)) for rank in range(shard_count)]
        for shards in (by_rows, by_batches):
            for replicated in (shards, 2 * shards if row_count % 2 else [shard for shard in shards for _ in range(3)]):
                assert get_kept_ids(replicated, noise=1e-4 if row_count > 2 else 0) == list(range(row_count))
            assert get_kept_ids(2 * shards, has_index=True) == list(range(row_count))


@pytest.mark.parametrize(("row_count", "shard_count", "batch_size"), [(100, 2, 8), (100, 3, 32), (1000, 4, 60)])
def test_a_ranks_batches_may_be_concatenated_before_update(row_count, shard_count, batch_size):
    batched_shards = shard_by_batches(row_count, shard_count, batch_size)
    shards = [[[row for batch in batches for row in batch]] for batches in batched_shards]
    assert get_kept_ids(shards, noise=1e-4) == get_kept_ids(shards, has_index=True) == list(range(row_count))


def test_batches_of_varying_size_are_padded_whole():
    batches = [list(range(start, stop)) for start, stop in ((0, 9), (9, 12), (12, 17), (17, 19))]
    shards = [list(BatchSamplerShard(batches, 3, rank)) for rank in range(3)]
    assert get_kept_ids(shards) == get_kept_ids(shards, has_index=True) == list(range(19))


@pytest.mark.parametrize("create_shards", [shard_by_rows, shard_by_batches])
def test_outputs_alone_are_matched_within_the_rounding_of_half_precision(create_shards):
    shards = create_shards(301, 2, 16)
    assert get_kept_ids(2 * shards, noise=1e-3 if create_shards is shard_by_batches else 1e-5, x_low=X_LOW) == list(
        range(301)
    )


@pytest.mark.parametrize("create_shards", [shard_by_rows, shard_by_batches])
def test_padding_may_have_other_outputs_under_dropout(create_shards):
    assert get_kept_ids(create_shards(101, 3, 8), noise=1.0) == list(range(101))


@pytest.mark.parametrize("shard_count", [2, 5, 48])
@pytest.mark.parametrize("row_count", [1200, 1187])
def test_a_smooth_recording_is_neither_replicas_nor_padding(row_count, shard_count):
    for shards in (shard_by_rows(row_count, shard_count, 10), shard_by_batches(row_count, shard_count, 5)):
        for replica_count in (1, 2):
            assert get_kept_ids(replica_count * shards, noise=1e-7, x_low=LOOP.clone()) == list(range(row_count))


def test_one_outlier_does_not_hide_replicas():
    for row in (0, 20):
        x_low = X_LOW.index_fill(0, torch.tensor(row), 1e6)
        assert get_kept_ids(2 * shard_by_rows(100, 2, 16), noise=1e-4, x_low=x_low) == list(range(100))


def test_repeated_inputs_are_told_apart_by_their_outputs():
    x_high = X_HIGH[torch.arange(101) % 5]
    assert get_kept_ids(shard_by_rows(101, 2, 64), x_high=x_high, x_low=X_LOW) == list(range(101))


def test_padding_that_also_occurs_elsewhere_counts_with_a_warning():
    repeats = torch.arange(101) % 5
    with pytest.warns(UserWarning, match="Pass each sample's id as `index`"):
        assert len(get_kept_ids(shard_by_rows(101, 2, 16), x_high=X_HIGH[repeats], x_low=X_LOW[repeats])) == 102


def test_silence_at_both_ends_of_a_recording_is_kept():
    x_low = X_LOW[:128].clone()
    x_low[:10] = 0
    x_low[-10:] = 0
    with pytest.warns(UserWarning, match="`index`"):
        assert get_kept_ids(shard_by_batches(128, 2, 16), x_low=x_low) == list(range(128))


def test_trials_with_the_same_target_are_different_samples():
    shards = [[list(range(50 * trial, 50 * trial + 50))] for trial in range(3)]
    target = X_HIGH[:50, :1].repeat(3, 1)
    assert get_kept_ids(shards, metric=tcm.ReconstructionError(), target=target, embedding=X_LOW) == list(range(150))


@pytest.mark.parametrize("batch_size", [10, 50])
@pytest.mark.parametrize("shard_count", [1, 2])
def test_the_same_samples_in_another_order_or_with_other_outputs_raise(shard_count, batch_size):
    shards = shard_by_rows(50 * shard_count, shard_count, batch_size)
    reversed_shards = [[batch[::-1] for batch in batches] for batches in shards]
    with pytest.raises(ValueError, match="hold the same samples"):
        get_kept_ids(shards + reversed_shards)
    with pytest.raises(ValueError, match="hold the same samples"):
        get_kept_ids(2 * shards, noise=0.5)
    assert get_kept_ids(shards + reversed_shards, has_index=True) == list(range(50 * shard_count))


def test_a_repeated_id_that_is_not_padding_raises():
    with pytest.raises(ValueError, match="id 2 twice on rank 1"):
        get_kept_ids([[[0, 1], [4, 5]], [[2, 3], [6, 2]]], has_index=True)


@pytest.mark.parametrize("second_size", [50, 49])
def test_ids_that_are_local_to_each_rank_raise(second_size):
    index = torch.cat([torch.arange(50), torch.arange(second_size)])
    columns = {"x_high": X_HIGH[: len(index)], "x_low": X_LOW[: len(index)], "index": index}
    shards = [Shard(0, range(50), [50], 50), Shard(1, range(50, len(index)), [second_size], second_size)]
    with pytest.raises(ValueError, match="id in the whole dataset"):
        remove_duplicates(METRIC, columns, shards, [None, None])


@pytest.mark.parametrize("create_shards", [shard_by_rows, shard_by_batches])
@pytest.mark.parametrize("batch_size", [8, 64])
def test_a_missing_reset_raises_on_several_ranks(create_shards, batch_size):
    with pytest.raises(ValueError, match=r"on rank 0 recur.*reset\(\)"):
        get_kept_ids([2 * batches for batches in create_shards(101, 2, batch_size)])


@pytest.mark.parametrize("max_samples", [None, 20])
@pytest.mark.parametrize("batch_sizes", [(40, 40), (1, 1), (3, 16), (16, 5)])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_missing_reset_raises_however_the_epochs_are_batched(is_sparse, batch_sizes, max_samples):
    x_high = X_HIGH[[0, 0, 1, 0, *range(2, 38)]]
    metric = tcm.Continuity(k=2, max_samples=max_samples)
    for epoch, batch_size in enumerate(batch_sizes):
        for rows in torch.arange(40).split(batch_size):
            metric.update(x_high[rows].to_sparse() if is_sparse else x_high[rows], X_LOW[rows] + epoch)
        if epoch == 0:
            metric.compute()
            metric = pickle.loads(pickle.dumps(metric))
    with pytest.raises(ValueError, match=r"`x_high` recur.*reset\(\).*`index`"):
        metric.compute()
    metric.reset()
    metric.update(x_high, X_LOW[:40])
    assert metric.compute() == F.continuity(x_high, X_LOW[:40], k=2, max_samples=max_samples)


def test_a_missing_reset_is_found_in_x_low_if_there_is_no_x_high():
    metric = tcm.Silhouette()
    for _ in range(2):
        metric.update(x_low=X_LOW[:30], labels=torch.arange(30) % 3)
    with pytest.raises(ValueError, match="`x_low` recur"):
        metric.compute()


@pytest.mark.parametrize(
    ("batches", "has_index"),
    [
        ([range(20), [*range(7), *range(20, 33)]], False),  # only 7 rows recur
        ([range(20), [20, *range(12)]], False),  # not from the start of an update
        ([[0, 1, 2] * 4] * 2, False),  # too few distinct rows
        ([range(20)] * 2, True),
    ],
)
def test_true_repeats_are_scored(batches, has_index):
    metric = tcm.Stress()
    rows = torch.tensor([row for batch in batches for row in batch])
    for positions in torch.arange(len(rows)).split([len(batch) for batch in batches]):
        metric.update(X_HIGH[rows[positions]], X_LOW[positions], positions if has_index else None)
    assert metric.compute() == pytest.approx(F.stress(X_HIGH[rows], X_LOW[: len(rows)]))
