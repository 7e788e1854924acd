import os
import subprocess
import sys
from pathlib import Path


def run_python(*arguments):
    """Run Python in a new process in the project root, without Triton's interpreter, and return its stdout."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run(
        [sys.executable, *arguments],
        env=environment,
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout
