"""The disk cache never serves code that is older than any of its sources, and a failed write costs only a compile."""

import importlib
import sys

import pytest

from torch_corrmetrics._engine import kernel_cache
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.runtime import numba_cache

RUNTIME = "from torch_corrmetrics._engine.runtime.numba_runtime import inlined, kernel\n"
SOURCES = {
    "__init__": "",
    "plain": "OFFSET = 1000\ndef run_on_host(): return 'a'\n",
    "inner": RUNTIME + "@inlined\ndef inner(): return 10\n",
    "outer": RUNTIME + "from cached.inner import inner\n@kernel\ndef outer(): return inner() + 100\n",
    "top": RUNTIME + "from cached.outer import outer\nfrom cached.plain import OFFSET, run_on_host\n"
    "@kernel\ndef top(): return outer() + OFFSET\n",
}


def unload_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "cached"]:
        del sys.modules[name]
    numba_cache._compute_source_digest.cache_clear()


def run_as_new_process():
    """Return the kernel's result, and whether it came from the disk."""
    unload_package()
    top = importlib.import_module("cached.top").top
    return top(), bool(top.stats.cache_hits)


@pytest.fixture
def edit_source(tmp_path, monkeypatch):
    directory = tmp_path / "cached"
    directory.mkdir()
    for name, text in SOURCES.items():
        (directory / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python's own cache misses an edit within the same second

    def edit_source(name, old, new):
        path = directory / f"{name}.py"
        path.write_text(path.read_text().replace(old, new))

    yield edit_source
    unload_package()


def test_only_a_change_to_compiled_code_or_constants_recompiles(edit_source):
    assert run_as_new_process() == (1110, False)
    assert run_as_new_process() == (1110, True)
    edit_source("inner", "10", "20")
    assert run_as_new_process() == (1120, False)
    edit_source("plain", "1000", "2000")
    assert run_as_new_process() == (2120, False)
    edit_source("plain", "'a'", "'b'")
    assert run_as_new_process() == (2120, True)


def test_a_cached_kernel_that_names_a_removed_class_is_not_loaded(edit_source):
    source = "import typing\nclass Old(typing.NamedTuple): x: int\n@kernel\ndef first(pair): return pair.x\n"
    edit_source("inner", "@inlined", source + "def call(): return first(Old(7))\n@inlined")
    for _ in range(2):
        unload_package()
        assert importlib.import_module("cached.inner").call() == 7
        edit_source("inner", "Old", "New")


def test_a_failed_write_leaves_no_stale_code(edit_source, monkeypatch, tmp_path):
    def fail_write(path, content):
        path.touch()
        raise OSError("No space left on device")

    run_as_new_process()
    edit_source("inner", "10", "20")
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.write_bytes", fail_write)
        assert run_as_new_process() == (1120, False)
    assert run_as_new_process() == (1120, False)
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_truncated_file_is_compiled_again(edit_source, tmp_path):
    run_as_new_process()
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    assert run_as_new_process() == (1110, False)
    assert run_as_new_process() == (1110, True)


def test_disallowed_compilation_applies_in_worker_threads(edit_source):
    top = importlib.import_module("cached.top").top
    with kernel_cache.set_compilation_allowed(False), pytest.raises(kernel_cache.KernelNotCachedError):
        ExecutionContext().run_parallel(lambda rows: top(), slice(0, 8), 1, "test")
    assert not top.signatures
    assert run_as_new_process() == (1110, False)
    with kernel_cache.set_compilation_allowed(False):
        assert run_as_new_process() == (1110, True)
