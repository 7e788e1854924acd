import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from matplotlib.figure import Figure

from tests.cli.helpers import write_dataset
from torch_corrmetrics.cli import main


class CommandResult(NamedTuple):
    exit_status: int
    stdout: str
    stderr: str


class CommandRunner:
    """Runs `corrmetrics` in this process. A command is a line that is split at spaces, then verbatim arguments."""

    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, command_line, *arguments):
        exit_status = main([*command_line.split(), *map(str, arguments)])
        return CommandResult(exit_status, *self.capsys.readouterr())

    def get_scores(self, command_line, *arguments):
        result = self.run(command_line, *arguments, "--json")
        assert result.exit_status == 0, result.stderr
        return json.loads(result.stdout, parse_constant=pytest.fail)

    def get_error(self, command_line, *arguments):
        """Check that the command fails with one line on stderr, and return that line."""
        result = self.run(command_line, *arguments)
        assert result.exit_status != 0
        assert result.stdout == ""
        assert result.stderr.startswith("corrmetrics: error: ")
        assert result.stderr.count("\n") == 1
        return result.stderr


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return CommandRunner(capsys)


@pytest.fixture
def samples(cli):
    """Data and a lossy embedding, saved as high.npy and low.npy."""
    high = np.random.default_rng(0).normal(size=(60, 5))
    low = high[:, :2] * 2
    np.save("high.npy", high)
    np.save("low.npy", low)
    return high, low


@pytest.fixture
def ring(cli):
    """A noisy, rotated ring and its angles, saved as ring.npy and angle.npy."""
    rng = np.random.default_rng(1)
    angle = rng.uniform(0, 2 * np.pi, 80)
    points = np.stack([np.cos(angle + 1), np.sin(angle + 1)], 1) + rng.normal(0, 0.1, (80, 2))
    np.save("ring.npy", points)
    np.save("angle.npy", angle)
    return points, angle


@pytest.fixture
def pairs(cli):
    """The inputs of each pair of a small dataset, saved in shapes/, corr/, maps/ and maps.npz."""
    return write_dataset(Path())


@pytest.fixture
def saved_figures(monkeypatch):
    """The matplotlib figures that the command saves."""
    figures = []
    save_figure = Figure.savefig

    def record_and_save(figure, path, **options):
        figures.append(figure)
        save_figure(figure, path)

    monkeypatch.setattr(Figure, "savefig", record_and_save)
    return figures
