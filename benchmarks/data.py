"""Inputs that the benchmarks and the tests share."""

import os
import random
from pathlib import Path

import torch
from torch import Tensor


class Sampler:
    """Draws the sizes and seeds of one area's sweep, so that no code can be tuned to them."""

    def __init__(self, seed: int, area: str) -> None:
        self._random = random.Random(f"{seed} {area}")

    def draw_size(self, typical_size: int) -> int:
        """Return a size between 0.8 and 1.25 times `typical_size`."""
        return round(typical_size * 1.25 ** self._random.uniform(-1, 1))

    def draw_seed(self) -> int:
        """Return a seed for random data."""
        return self._random.randrange(2**31)


def find_data_directory() -> Path | None:
    """Return the directory of real data, or None. Several files are for research only, so the project ships none."""
    directory = Path(os.environ.get("CORRMETRICS_DATA") or Path(__file__).parents[2] / "shared" / "data")
    return directory if directory.is_dir() else None


def make_curved_manifold(
    row_count: int, width: int, device: torch.device | str = "cpu", seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Return an 8-dimensional curved manifold in `width` dimensions, and a lossy 2-D embedding of it."""
    generator = torch.Generator().manual_seed(seed)
    latent = torch.randn(row_count, 8, generator=generator) * torch.tensor([3, 2, 1, 1, 0.7, 0.7, 0.5, 0.5])
    x_high = torch.tanh(latent @ torch.randn(8, width, generator=generator) / 4)
    x_high += 0.02 * torch.randn(row_count, width, generator=generator)
    x_low = latent[:, :2] + 0.1 * torch.randn(row_count, 2, generator=generator)
    return x_high.to(device), x_low.to(device)
