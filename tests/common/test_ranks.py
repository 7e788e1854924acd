"""Every metric gives its single-process value on any number of ranks, and no failure leaves a rank waiting."""

import pickle
from functools import cache, partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torchmetrics.utilities.distributed import gather_all_tensors

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from tests.common.helpers import (
    CASES,
    assert_same,
    every_case,
    get_leaves,
    get_reference_score,
    map_tensors,
    record_warnings,
)
from tests.common.ranks import call_or_return_error, get_arrival_order, run_ranks, shard_by_batches, shard_by_rows
from torch_corrmetrics import functional as F
from torch_corrmetrics._distributed import communicator
from torch_corrmetrics._engine import neighbors

X_HIGH, X_LOW = make_curved_manifold(101, 6)
SCORE = F.trustworthiness(X_HIGH, X_LOW)
FAILING_METHODS = ("_get_local_rows", "_compute_score", "_compute_or_nan")


def get_contiguous_rows(row_count, rank, world_size):
    return list(range(row_count * rank // world_size, row_count * (rank + 1) // world_size))


def create_layouts(row_count, world_size):
    """Return, by name, each shard's batches and whether they are assigned by rows. Adjacent ranks may share a shard."""
    shard_count = max(world_size // 2, 1)
    is_replicated_by_rows = shard_count == 1  # a single shard has no padding
    return {
        "row padding": (shard_by_rows(row_count, world_size, 8, shuffle=True), True),
        "batch padding": (shard_by_batches(row_count, world_size, 5), False),
        "replicas": (
            (shard_by_rows if is_replicated_by_rows else shard_by_batches)(row_count, shard_count, 9),
            is_replicated_by_rows,
        ),
    }


def get_own_batches(shards, rank, world_size):
    return shards[rank * len(shards) // world_size]


# These functions run on each rank, and return the results that the tests check.


def score_every_case(rank, world_size, device):
    def create_metric(case, batches, has_index):
        metric = case.build().to(device)
        with torch.inference_mode():
            for ids in batches:
                metric.update(**case.batch(ids), index=ids if has_index else None)
        return metric

    results = {}
    for case_number, case in enumerate(CASES):
        scores = results[str(case)] = {}
        for name, (shards, _) in create_layouts(len(case), world_size).items():
            for has_index in (False, True):
                metric = create_metric(case, get_own_batches(shards, rank, world_size), has_index)
                with record_warnings() as caught:
                    scores[name, has_index] = call_or_return_error(metric.compute)
                assert not caught, (str(case), name, caught[0].message)
        batches = [get_contiguous_rows(len(case), rank - 1, world_size - 1)] if rank else []
        metric = create_metric(case, batches, case.ordered)
        # The last rank fails before the first collective, before scoring, or after its last collective.
        method_name = FAILING_METHODS[case_number % len(FAILING_METHODS)]
        if rank == world_size - 1:
            vars(metric)[method_name] = partial(fail, getattr(metric, method_name), method_name == "_compute_or_nan")
        scores["failure"] = call_or_return_error(metric.compute)
        vars(metric).pop(method_name, None)
        scores["empty rank"] = metric.compute()
    return results


def fail(method, is_called_first, *args):
    if is_called_first:
        method(*args)
    raise ZeroDivisionError("on purpose")


def run_option_scenarios(rank, world_size, device):
    ids = get_contiguous_rows(101, rank, world_size)
    is_last = rank == world_size - 1

    def create_metric(rows=ids, x_high=X_HIGH, index=None, **options):
        metric = tcm.Trustworthiness(**options).to(device)
        metric.update(x_high[rows], X_LOW[rows], index)
        return metric

    results = {
        "own rows": F.trustworthiness(X_HIGH[ids], X_LOW[ids]),
        "forward": tcm.Trustworthiness().to(device)(X_HIGH[ids], X_LOW[ids]),
        "no sync": create_metric(sync_on_compute=False).compute(),
        "synced forward": tcm.Trustworthiness(dist_sync_on_step=True).to(device)(X_HIGH[ids], X_LOW[ids]),
        "custom gather": create_metric(dist_sync_fn=gather_all_tensors).compute(),
        "on the cpu": create_metric(compute_on_cpu=True).compute(),
        "mixed dtypes": create_metric(x_high=X_HIGH.double() if rank else X_HIGH).compute(),
        "subset": create_metric(max_samples=40).compute(),
        "no data": tcm.Trustworthiness().to(device).compute(),
    }
    with (
        patch.dict(communicator.MAX_CHUNK_BYTES, cpu=1000, cuda=1000),
        patch.object(dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor) as all_gather,
    ):
        results["small chunks"] = create_metric().compute()
    results["largest chunk"] = max((call.args[0].nbytes for call in all_gather.call_args_list), default=0)

    metric = create_metric(ids[:-1] if rank == 0 else ids)
    metric.compute()
    if rank == 0:
        metric.update(X_HIGH[ids[-1:]], X_LOW[ids[-1:]])
    results["one rank updates"] = metric.compute()
    with metric.sync_context():
        results["rows while synced"] = sum(map(len, metric.metric_state["x_low"]))
        results["while synced"] = metric.compute()
    results["after unsync"] = metric.compute()
    decoder = tcm.DecodingAccuracy().to(device)
    decoder.update(X_LOW[ids], X_LOW[ids, 0].sin())
    with decoder.sync_context():
        results["order while synced"] = call_or_return_error(decoder.compute)

    groups = [dist.new_group([member]) for member in range(world_size)]
    metric = create_metric(process_group=groups[rank])
    results["own group"] = [metric.clone().compute(), pickle.loads(pickle.dumps(metric)).compute()]

    repeated_ids = ids + ids[:1] * is_last
    metric = create_metric(repeated_ids, index=repeated_ids)
    results["id twice"] = call_or_return_error(metric.compute)
    metric.reset()
    metric.update(X_HIGH[ids], X_LOW[ids])
    results["after a failure"] = metric.compute()
    results["widths differ"] = call_or_return_error(create_metric(x_high=X_HIGH[:, : 5 + is_last]).compute)
    results["index on one rank"] = call_or_return_error(create_metric(index=ids if is_last else None).compute)
    invalid_x_low = X_LOW[ids] * (torch.nan if is_last else 1)
    metric = tcm.Trustworthiness(dist_sync_on_step=True).to(device)
    results["invalid synced forward"] = call_or_return_error(metric, X_HIGH[ids], invalid_x_low)

    allocate = communicator.memory.empty
    wide_x_high = X_HIGH.repeat(1, 100)

    def allocate_small(shape, *args):
        if is_last and shape[0] == wide_x_high.nbytes:
            raise MemoryError("on purpose")
        return allocate(shape, *args)

    with patch.object(communicator.memory, "empty", allocate_small):
        results["allocation fails"] = call_or_return_error(create_metric(x_high=wide_x_high).compute)

    search = neighbors.numpy_backend.search_neighbors
    with patch.object(neighbors.numpy_backend, "search_neighbors", wraps=search) as search_mock:
        create_metric().compute()
    results["rows searched"] = max((len(call.args[1]) for call in search_mock.call_args_list), default=None)
    return results


def run_subset_scenarios(rank, world_size, device):
    """With `max_samples`, a rank stores few of its rows."""
    results = {}
    for name, (shards, _) in create_layouts(101, world_size).items():
        for has_index in (False, True):
            metric = tcm.Trustworthiness(k=3, max_samples=12).to(device)
            for ids in get_own_batches(shards, rank, world_size):
                metric.update(X_HIGH[ids], X_LOW[ids], ids if has_index else None)
            results["subset", name, has_index] = call_or_return_error(metric.clone().compute)
    metric = tcm.Trustworthiness(k=3, max_samples=12).to(device)
    for ids in torch.randperm(101, generator=torch.Generator().manual_seed(rank)).split(10):
        metric.update(X_HIGH[ids], X_LOW[ids])
    return results | {"subset without a sampler": call_or_return_error(metric.compute)}


def run_checkpoint_scenarios(rank, world_size, device):
    ids = get_contiguous_rows(101, rank, world_size)

    def save_states(has_index):
        """Return each rank's state, and one that is saved while synced."""
        metric = tcm.Trustworthiness().to(device)
        metric.persistent(True)
        metric.update(X_HIGH[ids], X_LOW[ids], ids if has_index else None)
        states = [None] * world_size
        dist.all_gather_object(states, map_tensors(torch.Tensor.cpu, dict(metric.state_dict())))
        with metric.sync_context():
            return states, metric.state_dict()

    def load_state(state):
        metric = tcm.Trustworthiness().to(device)
        metric.persistent(True)
        metric.load_state_dict(state)
        return metric

    states, synced_state = save_states(has_index=False)
    indexed_states, indexed_synced_state = save_states(has_index=True)
    first = load_state(states[0])
    partial_metrics = (first, load_state(first.state_dict()), load_state(indexed_states[0]))
    results = {
        "own checkpoint": load_state(states[rank]).compute(),
        "synced checkpoint with index": load_state(indexed_synced_state).compute(),
        "synced checkpoint": call_or_return_error(load_state(synced_state).compute),
        "rank 0's checkpoint": [call_or_return_error(metric.compute) for metric in partial_metrics],
        "all checkpoints": states,
    }
    first.reset()
    first.update(X_HIGH[ids], X_LOW[ids])
    results["reset checkpoint"] = first.compute()

    resumed = load_state(tcm.Trustworthiness().state_dict())
    for batch in shard_by_batches(101, world_size, 8 if world_size > 1 else 101)[rank]:
        resumed = load_state(resumed.state_dict())
        resumed.update(X_HIGH[batch], X_LOW[batch])
    return results | {"checkpoint after every batch": call_or_return_error(resumed.compute)}


def run_logging_scenarios(rank, world_size, device):
    # Only the last rank has data, so the other ranks cannot know that the first metric is skipped.
    evaluator = tcm.EmbeddingEvaluator([tcm.NeighborhoodHit(), tcm.Trustworthiness(), tcm.Continuity()]).to(device)
    results = {}
    views = []
    for name, rows in (("logged early", slice(60)), ("logged late", slice(60, None))):
        if rank == world_size - 1:
            evaluator.update(X_HIGH[rows], X_LOW[rows])
        views = views or evaluator.items()
        with torch.inference_mode():
            results[name] = {key: view.compute() for key, view in views}
    return results


def run_divergent_metric(rank, world_size, device):
    class Divergent(tcm.EmbeddingMetric):
        def score(self, samples):
            if rank == world_size - 1:
                raise tcm.UndefinedScoreError("only here")
            return samples.ranks_in_high(5).double().mean()

    ids = get_contiguous_rows(101, rank, world_size)
    metric = Divergent().to(device)
    metric.update(X_HIGH[ids], X_LOW[ids])
    return {"one rank stops early": call_or_return_error(metric.compute)}


def run_dtensor_scenarios(rank, world_size, device):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    mesh = init_device_mesh(device, (world_size,))

    def wrap(tensor):
        tensor = tensor.to(device)
        return AsyncCollectiveTensor(tensor) if rank % 2 else DTensor.from_local(tensor, mesh)

    # Each rank checks a part of the cases, with one of the two tensor types.
    results = {
        str(case): call_or_return_error(case.function, **map_tensors(wrap, case.batch()), **case.options)
        for case in CASES[rank // 2 :: max(world_size // 2, 1)]
    }
    sharded = DTensor.from_local(X_LOW.to(device), mesh, [Shard(1)])
    return {"wrapped": results, "sharded": call_or_return_error(F.trustworthiness, X_HIGH, sharded)}


def run_all_scenarios(device, rank, world_size):
    results = {}
    for run_scenarios in (
        run_option_scenarios,
        run_subset_scenarios,
        run_checkpoint_scenarios,
        run_logging_scenarios,
        run_divergent_metric,
    ):
        results |= run_scenarios(rank, world_size, device)
    if world_size > 1:
        results |= score_every_case(rank, world_size, device) | run_dtensor_scenarios(rank, world_size, device)
    return results


@cache
def launch(world_size, backend, device):
    return run_ranks(partial(run_all_scenarios, device), world_size, backend)


def create_fixture(*cpu_world_sizes):
    gpu_setups = [(2, "gloo", "cuda")]
    if torch.cuda.device_count() > 1 or 1 in cpu_world_sizes:
        gpu_setups.append((max(torch.cuda.device_count(), 1), "nccl", "cuda"))
    setups = [(world_size, "gloo", "cpu") for world_size in cpu_world_sizes]
    setups += [pytest.param(setup, marks=pytest.mark.cuda) for setup in gpu_setups]
    return pytest.fixture(params=setups, ids=lambda setup: "-".join(map(str, setup)))


@create_fixture(1, 4)
def ranks(request):
    """The results of each rank."""
    return launch(*request.param)


@create_fixture(4)
def several_ranks(request):
    return launch(*request.param)


@every_case
def test_padding_and_replicas_count_once(case, several_ranks):
    for name, (shards, by_rows) in create_layouts(len(case), len(several_ranks)).items():
        arrival_order = get_arrival_order(shards, by_rows)
        assert sorted(arrival_order) == list(range(len(case)))
        assert sum(len(ids) for batches in shards for ids in batches) > len(case) or len(shards) == 1
        expected = case.function(**case.batch(arrival_order), **case.options)
        for results in several_ranks:
            assert_same(results[str(case)][name, True], get_reference_score(case))
            actual = results[str(case)][name, False]
            if case.ordered and len(shards) > 1:
                assert "`index`" in str(actual)
                continue
            assert_same(actual, expected)
            for actual_leaf, single_process_leaf in zip(
                get_leaves(actual), get_leaves(get_reference_score(case)), strict=True
            ):
                if not actual_leaf.ndim:
                    assert_same(actual_leaf, single_process_leaf)


@every_case
def test_a_failure_on_one_rank_raises_on_all_and_loses_no_data(case, several_ranks):
    last_rank = len(several_ranks) - 1
    for rank, results in enumerate(several_ranks):
        remote_error = RuntimeError(f"Rank {last_rank} failed with ZeroDivisionError: on purpose")
        expected = ZeroDivisionError("on purpose") if rank == last_rank else remote_error
        assert repr(results[str(case)]["failure"]) == repr(expected)
        assert_same(results[str(case)]["empty rank"], get_reference_score(case))


@every_case
def test_tensor_parallel_outputs_are_accepted(case, several_ranks):
    scores = [results["wrapped"][str(case)] for results in several_ranks if str(case) in results["wrapped"]]
    assert len(scores) >= 2
    for score in scores:
        assert_same(score, get_reference_score(case))
        assert all(type(leaf) is torch.Tensor for leaf in get_leaves(score))


def test_a_sharded_dtensor_is_refused_with_advice(several_ranks):
    for results in several_ranks:
        assert "`x_low` is a DTensor" in str(results["sharded"])
        assert ".full_tensor()" in str(results["sharded"])


def test_synced_options_give_the_global_score(ranks):
    for results in ranks:
        for name in ("synced forward", "custom gather", "on the cpu", "mixed dtypes", "one rank updates"):
            assert_same(results[name], SCORE)
        for name in ("while synced", "after unsync", "after a failure", "small chunks"):
            assert_same(results[name], SCORE)
        assert results["largest chunk"] <= 1000
        assert results["rows while synced"] == 101
        assert_same(results["subset"], F.trustworthiness(X_HIGH, X_LOW, max_samples=40))
        assert results["no data"].isnan()


def test_local_options_give_the_local_score(ranks):
    for results in ranks:
        for actual in (results["forward"], results["no sync"], *results["own group"]):
            assert_same(actual, results["own rows"])


def test_the_ranks_share_the_search():
    assert all(results["rows searched"] <= 1.2 * 101 / 4 for results in launch(4, "gloo", "cpu"))


def test_invalid_input_on_one_rank_raises_on_all(ranks):
    for results in ranks:
        assert "twice" in str(results["id twice"])
        assert "`x_low` must be finite" in str(results["invalid synced forward"])


def test_disagreement_between_ranks_raises_on_all(several_ranks):
    for results in several_ranks:
        assert "width must not change" in str(results["widths differ"])
        assert "`index` is present in rank" in str(results["index on one rank"])
        assert "Collective mismatch" in str(results["one rank stops early"])
        assert "on purpose" in str(results["allocation fails"])
        assert f"lost across {len(several_ranks)} ranks" in str(results["order while synced"])


@pytest.mark.parametrize("has_index", [False, True])
def test_max_samples_counts_padding_and_replicas_once(has_index, several_ranks):
    expected = F.trustworthiness(X_HIGH, X_LOW, k=3, max_samples=12, index=range(101) if has_index else None)
    for results in several_ranks:
        for name in create_layouts(101, len(several_ranks)):
            assert_same(results["subset", name, has_index], expected)
        assert "hold the same samples" in str(results["subset without a sampler"])


def test_checkpoints_count_each_saved_row_once(ranks):
    for results in ranks:
        for name in ("own checkpoint", "reset checkpoint", "checkpoint after every batch"):
            assert_same(results[name], SCORE)
        assert_same(results["synced checkpoint with index"], F.trustworthiness(X_HIGH, X_LOW, index=range(101)))
        if len(ranks) > 1:
            assert all("Call reset() after loading" in str(error) for error in results["rank 0's checkpoint"])
            assert "loaded more than once" in str(results["synced checkpoint"])


def test_one_process_needs_the_checkpoint_of_every_rank(ranks):
    metrics = [tcm.Trustworthiness() for _ in ranks]
    for metric, state in zip(metrics, ranks[0]["all checkpoints"], strict=True):
        metric.load_state_dict(state)
    first, *others = metrics
    for other in others:
        with pytest.raises(ValueError, match=f"saved in {len(ranks)} parts"):
            first.compute()
        first.merge_state(other)
    assert_same(first.compute(), SCORE)


def test_logged_views_agree_across_ranks(ranks):
    for results in ranks:
        for name, row_count in (("logged early", 60), ("logged late", 101)):
            assert_same(results[name]["trustworthiness"], F.trustworthiness(X_HIGH[:row_count], X_LOW[:row_count]))
            assert_same(results[name]["continuity"], F.continuity(X_HIGH[:row_count], X_LOW[:row_count]))
