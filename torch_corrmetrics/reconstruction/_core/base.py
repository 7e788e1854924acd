"""The base classes of the metrics that score a recording."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._metric import table
from torch_corrmetrics._metric.base import GatheredState, TableMetric
from torch_corrmetrics._metric.inputs import Array, check_option_unset
from torch_corrmetrics._metric.results import TooFewSamplesError, UndefinedScoreError
from torch_corrmetrics._metric.table import Table
from torch_corrmetrics.reconstruction._core.inputs import (
    InputFormat,
    as_ring,
    as_rows,
    as_target,
    convert_to_radians,
    find_complete_rows,
)
from torch_corrmetrics.reconstruction._core.options import (
    AligningClassOptions,
    Alignment,
    AlignmentOptions,
    Manifold,
    RecordingClassOptions,
)
from torch_corrmetrics.reconstruction._core.recording import Recording

MIN_SAMPLES = 3


class ReconstructionMetric(TableMetric):
    """A score of how well an embedding recovers an angle or a position. Subclass it and implement `score`.

    Attributes:
        higher_is_better: the direction of the score.
        result_keys: if `score` returns a dict, each key's direction: True, False or None.
        depends_on_order: set it if the score depends on the row order. Several ranks then require `index`.
        takes_features: set it to accept an embedding of any width for a circular target, rather than a ring or angles.

    Args:
        manifold: `"circular"` for a target of angles, `"spatial"` for positions.
        kwargs: those below, and `key`, `validate_args` and the other options that every metric takes.

    Keyword Args:
        nan_policy (str): `"omit"` drops the rows that hold NaN or are masked; `"raise"` refuses them.
        unit (str): of a target of angles, `"radians"` or `"degrees"`. If it is not stated, a value beyond ±4π is an
            error. Results are always in radians.
        embedding_unit (str): the same, for an embedding of angles.

    Example:
        >>> class WorstError(ReconstructionMetric):
        ...     higher_is_better = False
        ...
        ...     def score(self, recording):
        ...         return recording.align().errors().max()
        >>> WorstError()([0.0, 1.0, 2.0, 3.5], [1.0, 2.0, 3.0, 4.0])
        tensor(0.5000, dtype=torch.float64)
    """

    depends_on_order = False
    takes_features = False

    _embedding_name = "embedding"  # of `update`'s first argument, and of its column in the state
    _identifying_columns = ("target", "embedding", "angles")

    def __init__(self, manifold: Manifold = "circular", **kwargs: Unpack[RecordingClassOptions]) -> None:
        options: Any = dict(kwargs)
        self.manifold = manifold
        self._input_format = InputFormat(
            manifold,
            nan_policy=options.pop("nan_policy", "raise"),
            unit=options.pop("unit", None),
            embedding_unit=options.pop("embedding_unit", None),
            takes_features=self.takes_features,
        )
        super().__init__((self._embedding_name, "target"), **options)

    def update(self, embedding: Array, target: Array, index: Array | None = None) -> None:
        """Add time steps.

        Args:
            embedding: `[n, 2]` points on a ring or `[n]` angles; for positions or a decoder, `[n]` or `[n, e]`.
            target: `[n]` angles, or for a spatial manifold `[n]` or `[n, d]` positions.
            index: `[n]`, each row's time step in the recording.
        """
        self._store_batch(embedding=embedding, target=target, index=index)

    @abstractmethod
    def score(self, recording: Recording) -> Any:
        """Return a number, or a dict of numbers. Raise `UndefinedScoreError` if there is no score."""

    def _convert_embedding(self, embedding: Any) -> Tensor:
        tensor = self._convert_tensor("embedding", embedding)
        if self.takes_features or self.manifold == "spatial":
            return as_rows("embedding", tensor)
        return as_ring(tensor)

    def _convert_target(self, target: Any) -> Table:
        return {"target": as_target(self._convert_tensor("target", target), self.manifold)}

    def _convert_batch(self, inputs: Mapping[str, Any]) -> Table:
        # Rows with NaN are stored too: without `index`, only they show which rows are consecutive.
        batch = {self._embedding_name: self._convert_embedding(inputs[self._embedding_name])}
        batch |= self._convert_target(inputs["target"])
        self._input_format.check_shapes(batch)
        if self.validate_args:
            self._input_format.check_values(batch)
        return batch

    def _compute_score(self, rows: GatheredState) -> Any:
        columns = dict(rows.columns)
        index = columns.pop("index", None)
        if not columns:
            raise UndefinedScoreError("there are no data")
        if rows.shard_count > 1 and index is None and self.depends_on_order:
            raise ValueError(
                f"{type(self).__name__} depends on the order of the rows, which is lost across {rows.shard_count} "
                "ranks. Pass each row's time step as `index` to every update."
            )
        if self._input_format.nan_policy == "omit":
            columns, index = _drop_gaps(columns, index)
        if not self.validate_args and not all(column.isfinite().all() for column in columns.values()):
            raise UndefinedScoreError("the inputs hold NaN or inf")
        if not (self.validate_args and self._is_function):  # `update` has not checked the rows of a loaded state
            self._input_format.check_values(columns)
        row_count = table.count_rows(columns)
        if row_count < MIN_SAMPLES:
            raise TooFewSamplesError(f"at least {MIN_SAMPLES} samples are needed, but there are {row_count}")
        return self.score(self._create_recording(columns, index, rows.context))

    def _create_recording(self, columns: Table, index: Tensor | None, context: ExecutionContext) -> Recording:
        embedding = columns[self._embedding_name]
        target = columns.get("target", embedding[:, :0])
        return Recording(
            embedding=convert_to_radians(embedding, self._input_format.embedding_unit),
            target=convert_to_radians(target, self._input_format.unit).double(),
            manifold=self.manifold,
            embedding_is_angles=self._input_format.is_angles(embedding),
            index=index,
            context=context,
            dtypes={"embedding": embedding.dtype, "target": target.dtype},
        )


class AligningMetric(ReconstructionMetric):
    """A metric that takes the options of `Recording.align`, and stores them as `alignment`."""

    def __init__(self, manifold: Manifold = "circular", **kwargs: Unpack[AligningClassOptions]) -> None:
        options: Any = dict(kwargs)
        self.alignment: Any = {name: options.pop(name) for name in Alignment.__annotations__ if name in options}
        super().__init__(manifold, **options)
        alignment = AlignmentOptions(**self.alignment)
        if manifold == "spatial":
            check_option_unset("center", alignment.center, "auto", 'manifold="circular"')
        else:
            check_option_unset("allow_scaling", alignment.allow_scaling, True, 'manifold="spatial"')


def _drop_gaps(columns: Table, index: Tensor | None) -> tuple[Table, Tensor | None]:
    """Drop the rows with NaN. The returned index keeps the time steps of the others."""
    complete_rows = find_complete_rows(*columns.values())
    if len(complete_rows) == 0:
        raise UndefinedScoreError("there are no data, since every row holds NaN")
    if len(complete_rows) == table.count_rows(columns):
        return columns, index
    complete_columns = {name: column[complete_rows] for name, column in columns.items()}
    return complete_columns, complete_rows if index is None else index[complete_rows]
