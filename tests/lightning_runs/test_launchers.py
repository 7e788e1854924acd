"""The examples of docs/distributed.md give the single-process scores on four real ranks."""

import os
from functools import cache

import pytest

from tests.common.ranks import run_ranks
from tests.test_docs import ROOT, get_code_blocks
from torch_corrmetrics import functional as F

EXAMPLES = ["ddp", "accelerate", "fabric", "fsdp", "tensor_parallelism", "process_group"]


def load_page():
    names = {"__name__": "page"}
    for language, code in get_code_blocks(ROOT / "docs" / "distributed.md"):
        if language == "python":
            exec(code, names)
    return names


def run_examples(rank, world_size):
    # The variables that torchrun sets. The process group exists already, so the address is never used.
    environment = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    environment |= {"GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    os.environ.update({name: str(value) for name, value in environment.items()})
    page = load_page()
    return {name: {key: float(score) for key, score in page[f"evaluate_with_{name}"]().items()} for name in EXAMPLES}


@cache
def launch():
    return run_ranks(run_examples, 4)


def test_every_example_is_run():
    assert {name.removeprefix("evaluate_with_") for name in load_page() if name.startswith("evaluate_with_")} == set(
        EXAMPLES
    )


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_rank_gets_the_single_process_scores(name):
    page = load_page()
    expected = F.evaluate_embedding(page["DATA"], page["create_encoder"]()(page["DATA"]))
    for scores in launch():
        assert scores[name] == pytest.approx({key: score.item() for key, score in expected.items()}, abs=1e-6)
