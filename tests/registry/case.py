from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Case:
    """One metric with one choice of options.

    Attributes:
        metric: the class.
        function: its functional form.
        rows: the keywords of `update` that have an entry per sample or pair, as tensors or lists. The row count
            must be divisible by neither 2 nor 3, and a third of the rows must be enough for a defined score.
        spoil: converts the keywords of a batch to keywords that `update` must refuse.
        options: the arguments of the constructor.
        shared: the keywords that every batch receives whole.
        half: the inputs that a model may pass in half precision.
        ordered: whether the score depends on the row order, so that it needs `index` on several ranks.
        label: distinguishes several cases of one class.
        has_noise_limit: whether the score of tied inputs is the limit of the score under vanishing noise.
        worse: converts the keywords of all rows to those of a clearly worse prediction, which every score that has a
            direction must detect.
    """

    metric: type
    function: Callable
    rows: dict
    spoil: Callable[[dict], dict]
    options: dict = field(default_factory=dict)
    shared: dict = field(default_factory=dict)
    half: tuple = ()
    ordered: bool = False
    label: str = ""
    worse: Callable[[dict], dict] | None = None
    has_noise_limit: bool = True

    def __str__(self):
        return self.metric.__name__ + (f"-{self.label}" if self.label else "")

    def __len__(self):
        return len(next(iter(self.rows.values())))

    def build(self, **extra_options):
        return self.metric(**self.options, **extra_options)

    def batch(self, ids=None):
        """Return the keywords of `update` for the rows `ids`, as new objects."""
        ids = list(range(len(self)) if ids is None else ids)
        selected = {
            name: [values[i] for i in ids] if isinstance(values, list) else values[ids]
            for name, values in self.rows.items()
        }
        return {**selected, **self.shared}
