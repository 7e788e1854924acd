"""The description of each input of the family, and of the inputs that a metric requires."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torch_corrmetrics._metric.inputs import Array

type Shapes = Any  # a `Shape`, `(vertices, faces)`, vertices or a mesh object; or a batch of them
type Truth = Array | Literal["identity"]


class Input(NamedTuple):
    """One keyword of `update`.

    Attributes:
        axes: the axes of one pair's array. Axes with the same name must have the same length.
        kind: how the value is read.
        is_prediction: whether the input determines the batch size.
        target_axis: for indices, the axis that they refer to.
        is_truncated: whether the last axis may be longer than in the other inputs. The excess is ignored.
        sparse_axes: the axes of its sparse form, if it has one.
    """

    axes: tuple[str, ...]
    kind: Literal["array", "indices", "mask", "shape", "count"] = "array"
    is_prediction: bool = False
    target_axis: str = ""
    is_truncated: bool = False
    sparse_axes: tuple[str, ...] = ()


INPUTS = {
    "p2p21": Input(("n_b",), "indices", is_prediction=True, target_axis="n_a"),
    "p2p12": Input(("n_a",), "indices", is_prediction=True, target_axis="n_b"),
    "barycentric_ba": Input(("n_b", "4"), is_prediction=True, sparse_axes=("n_b", "n_a")),
    "points_ba": Input(("n_b", "3"), is_prediction=True),
    "corr_a": Input(("m",), "indices", target_axis="n_a"),  # without `corr_b`, m is n_b
    "corr_b": Input(("m",), "indices", target_axis="n_b"),
    "corr_a_sym": Input(("m",), "indices", target_axis="n_a"),
    "scale_a": Input(()),
    "dist_a": Input(("n_a", "n_a")),
    "shape_a": Input(("n_a",), "shape"),
    "shape_b": Input(("n_b",), "shape"),
    "mask_a": Input(("n_a",), "mask"),
    "mask_b": Input(("n_b",), "mask"),
    "overlap_ab": Input(("n_a",), is_prediction=True),
    "overlap_ba": Input(("n_b",), is_prediction=True),
    "soft_perm_ba": Input(("n_b", "n_a"), is_prediction=True, sparse_axes=("n_b", "n_a")),
    "feat_a": Input(("n_a", "c"), is_prediction=True),
    "feat_b": Input(("n_b", "c"), is_prediction=True),
    "fmap12": Input(("k_b", "k_a"), is_prediction=True),
    "fmap21": Input(("k_a", "k_b"), is_prediction=True),
    "evals_a": Input(("k_a",), is_truncated=True),
    "evals_b": Input(("k_b",), is_truncated=True),
    "evecs_a": Input(("n_a", "k_a"), is_truncated=True),
    "evecs_b": Input(("n_b", "k_b"), is_truncated=True),
    "n_a": Input(("n_a",), "count"),
    "n_b": Input(("n_b",), "count"),
}
MAP_INPUTS = ("p2p21", "barycentric_ba", "points_ba")  # the forms of a map from B to A; only the first present is read
MISSING_TRUTH_ADVICE = (
    "Pass `corr_a`, with `corr_b` unless it has an entry for each vertex of B; or corr_a='identity' if vertex i of B "
    "is vertex i of A."
)


class MissingInputError(TypeError, ValueError):
    """A required input is absent."""

    def __init__(self, message: str) -> None:
        needs_advice = "`corr_a`" in message and MISSING_TRUTH_ADVICE not in message
        super().__init__(f"{message} {MISSING_TRUTH_ADVICE}" if needs_advice else message)


class InputRequirements:
    """The inputs that a metric declares.

    Attributes:
        positional_name: the input that may be passed by position.
        used: the inputs that are read and validated: the declared ones, and those that give a pair's sizes.
        required_names: every input that occurs in a requirement.

    Args:
        required: the metric's `required_inputs`. Wherever `p2p21` is required, `barycentric_ba` is accepted too.
        optional: its `optional_inputs`.
        own: its `own_inputs`.
    """

    def __init__(self, required: Sequence[str], optional: Sequence[str], own: Mapping[str, Sequence[str]]) -> None:
        if not required or isinstance(required, str):
            raise TypeError("A correspondence metric must list its `required_inputs`, such as ('p2p21', 'shape_a').")
        descriptions = dict(INPUTS)
        for name, axes in own.items():
            if name in INPUTS or isinstance(axes, str):
                raise ValueError(f"`own_inputs` must map new names to axes such as ('n_b',), but has {name}: {axes!r}.")
            descriptions[name] = Input(tuple(axes), is_prediction=True)

        self._requirements = [_parse_requirement(text) for text in required]
        self.positional_name = self._requirements[0][0][0]
        self.required_names = [name for options in self._requirements for names in options for name in names]
        if unknown_names := {*self.required_names, *optional} - descriptions.keys():
            raise ValueError(
                f"`required_inputs` names {min(unknown_names)!r}, but the inputs are {', '.join(INPUTS)}. "
                "Declare a new input in `own_inputs`."
            )
        used_names = [*self.required_names, *optional, *own, "shape_a", "shape_b", "n_a", "n_b"]
        if "corr_a" in self.required_names:
            used_names.append("corr_b")
        self.used = {name: descriptions[name] for name in used_names}

    def describe_missing_inputs(self, input_names: Collection[str]) -> str:
        """Describe the requirements that these inputs do not meet. The result is empty if they meet all."""
        present = set(input_names)
        descriptions = []
        for options in self._requirements:
            if not any(map(present.issuperset, options)):
                descriptions.append(" or ".join(f"`{'` with `'.join(names)}`" for names in options))
        return " and ".join(descriptions)


def _parse_requirement(text: str) -> list[list[str]]:
    """Return the lists of inputs of which any one meets a requirement such as `"a | b + c"`."""
    options = [option.split("+") for option in text.replace(" ", "").split("|")]
    vertex_map_options = [names for names in options if "p2p21" in names]
    return options + [["barycentric_ba" if name == "p2p21" else name for name in names] for names in vertex_map_options]
