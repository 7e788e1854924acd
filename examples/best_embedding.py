"""Pick the best of several embeddings of handwritten digits: `python examples/best_embedding.py OUT.png`."""

import sys

from matplotlib import pyplot
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE, Isomap

from torch_corrmetrics import functional as F, plot

SCORES = ["trustworthiness", "continuity", "neighborhood_hit", "shepard_correlation", "rnx_auc"]
CRITERION = "rnx_auc"  # weighs neighbourhoods of every size, so it favours no one perplexity


def main(output_path, n_digits=None):
    digits, labels = (array[:n_digits] for array in load_digits(return_X_y=True))
    methods = {
        "PCA": PCA(2, random_state=0),
        "Isomap": Isomap(n_neighbors=15),
        **{f"t-SNE, perplexity {p}": TSNE(perplexity=p, max_iter=500, random_state=0) for p in (3, 30)},
    }
    candidates = {name: method.fit_transform(digits) for name, method in methods.items()}

    table = F.compare_embeddings(digits, candidates, [*SCORES, "co_ranking_curve"], labels=labels, k=10)
    best_name = max(table, key=lambda name: table[name][CRITERION])

    print(" " * 20, *SCORES, sep="  ")
    for name, scores in table.items():
        print(f"{name:20}", *(f"{scores[key]:{len(key)}.3f}" for key in SCORES), sep="  ")
    print(f"The best by {CRITERION}: {best_name}")
    plot_candidates(candidates, labels, table, best_name).savefig(output_path, dpi=100, pil_kwargs={"optimize": True})
    pyplot.close()
    return best_name


def plot_candidates(candidates, labels, table, best_name):
    """Plot each candidate, coloured by digit, beside the R_NX curves of all."""
    names = list(candidates)
    layout = [[*names[:2], "curves"], [*names[2:], "curves"]]
    figure, axes = pyplot.subplot_mosaic(layout, figsize=(11, 5), width_ratios=[1, 1, 2.2], layout="constrained")
    figure.get_layout_engine().set(wspace=0.05, h_pad=0.1)
    for name, points in candidates.items():
        axes[name].scatter(*points.T, s=3, c=labels, cmap="tab10", linewidths=0)
        axes[name].set_title(
            f"Best: {name}" if name == best_name else name, size=10, weight=700 if name == best_name else 400
        )
        axes[name].set_aspect("equal", adjustable="datalim")
        axes[name].set_axis_off()
    plot.rnx_curves({name: scores["co_ranking_curve"] for name, scores in table.items()}, ax=axes["curves"])
    return figure


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "best_embedding.png")
