"""Every code block of the README and the manual runs as written."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import torch_corrmetrics as tcm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def get_code_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if get_code_blocks(page)], ids=lambda page: page.name)
def test_code_blocks(page, tmp_path, monkeypatch):
    """`python` and `bash` blocks run in order, in an empty directory. `sh` blocks install things, so CI runs those."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    names = {"__name__": "page"}
    scripts = "".join(path.read_text() for path in (ROOT / ".ci").iterdir())
    for language, code in get_code_blocks(page):
        assert language in ("python", "bash", "sh", "text")
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "bash":
            process = subprocess.run(
                ["bash", "-euo", "pipefail", "-c", code], capture_output=True, text=True, timeout=300
            )
            assert process.returncode == 0, f"{code}\n{process.stderr}"
        elif language == "sh":
            assert all(line.partition("#")[0].strip() in scripts for line in code.splitlines()), code


def test_the_reference_covers_every_export():
    on_page_markdown = runpy.run_path(str(ROOT / "docs" / "hooks.py"))["on_page_markdown"]
    reference = "".join(page.read_text() for page in (ROOT / "docs" / "reference").iterdir())
    documented = re.findall(r"^::: ([\w.]+)", on_page_markdown(reference), re.MULTILINE)
    exported = [getattr(module, name) for module in (tcm, tcm.functional) for name in module.__all__]
    paths = {f"{export.__module__}.{export.__name__}" for export in exported if callable(export)}
    assert {path for path in paths if not any(f"{path}.".startswith(f"{entry}.") for entry in documented)} == set()
