"""Decode head direction from simulated neurons, and check that their activity lies on a ring.

Run it with `python examples/head_direction.py`.
"""

import numpy as np

from torch_corrmetrics import functional as F


def simulate_recording(step_count: int = 6000, neuron_count: int = 60, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return spike counts of head-direction cells, and the tracked heading, which is NaN in a few gaps."""
    rng = np.random.default_rng(seed)
    turning = np.convolve(rng.normal(0, 0.03, step_count), np.ones(25), mode="same")
    heading = np.cumsum(turning) % (2 * np.pi)
    preferred = np.linspace(0, 2 * np.pi, neuron_count, endpoint=False) + rng.normal(0, 0.1, neuron_count)
    spikes = rng.poisson(0.2 + 8 * np.exp(2 * (np.cos(heading[:, None] - preferred) - 1)))
    for start in rng.integers(step_count, size=10):
        heading[start : start + 30] = np.nan
    return spikes, heading


def compute_principal_components(spikes: np.ndarray, component_count: int = 2) -> np.ndarray:
    centred = np.sqrt(spikes) - np.sqrt(spikes).mean(0)
    return centred @ np.linalg.eigh(centred.T @ centred)[1][:, -component_count:]


def main() -> None:
    spikes, heading = simulate_recording()
    embedding = compute_principal_components(spikes)

    shape = F.circular_structure(embedding)
    print(f"spread of the ring's radius: {shape['distance_cv']:.1%}")

    fit = F.alignment_metrics(embedding, heading, nan_policy="omit")
    print(f"error of the ring's angle: {fit['error'].rad2deg():.1f} degrees")
    print(f"correlation with the heading: {fit['correlation']:.3f}")

    decoding = F.decoding_accuracy(spikes, heading, nan_policy="omit")
    print(f"error of a linear decoder: {decoding['test_error'].rad2deg():.1f} degrees")

    shifted = F.decoding_accuracy(spikes, np.roll(heading, len(heading) // 2), nan_policy="omit")
    print(f"error by chance: {shifted['test_error'].rad2deg():.1f} degrees")

    decoder = F.fit_decoder(spikes, heading, "circular", nan_policy="omit")
    print(f"steps decoded in the tracking gaps: {len(decoder(spikes[np.isnan(heading)]))}")


if __name__ == "__main__":
    main()
