"""Running one function in several threads at once."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def run_in_threads(function: Callable[[], None], thread_count: int) -> None:
    """Call `function` in `thread_count` ≥ 2 threads, including this one. Wait for all, and raise any exception."""
    with ThreadPoolExecutor(thread_count - 1) as pool:
        futures = [pool.submit(function) for _ in range(thread_count - 1)]
        function()
    for future in futures:
        future.result()
