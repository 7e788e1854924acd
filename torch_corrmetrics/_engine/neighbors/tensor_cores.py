"""Bounds on the error of squared distances that are computed on float16 tensor cores.

**The model** (Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores", arXiv 2512.07004). A tensor core adds
`block_size` exact products to its float32 accumulator in one step. It aligns all terms to the largest exponent, keeps
`extra_bits` more bits than float32 has, truncates each term, adds them, and truncates the sum to float32.

**Notation.** u = 2⁻²³, S = |a|² + |b|² and P = Σ|aᵢbᵢ| ≤ S/2. The squared distance is S − 2a·b, so an error of εP in
the dot product is at most εS in the distance.

**One step.** Let 2ᵉ be the power of the largest exponent, and q = u·2ᵉ/2^extra_bits the quantum. The term with that
exponent is exact, and each of the other `block_size` terms loses less than q. Their sum is a multiple of q, so if its
exponent is f ≥ e, truncating it to float32 loses at most u·2ᶠ − q. Since 2ᵉ ≤ 2ᶠ ≤ P, the step loses less than
`(block_size − 1)/2^extra_bits + 1` times uP. A sum with f < e loses less. Integers with P < 2²³ are exact on every
card, because q is then below 1.

**Split products.** In units of uS, `triton_tiles.compute_distance_tile` has these errors:

| source | bound | reason |
| --- | --- | --- |
| truncation | `error_per_product · chunk_width` | each chunk starts from 0, so the chunks' P add up |
| adding the chunks | 1/2 each | rounded to nearest, and no partial sum exceeds P |
| splitting | 6 | two parts represent a coordinate to 2u, in a and in b; the omitted low · low is up to 2u |
| parts below 2⁻¹⁴ | 1 | their error is 2⁻²⁵, and 2⁻²⁴·abs(x) ≤ ux² + 2⁻²⁷; the absolute error has the constant |
| the norms and the last two sums | 2.5 | rounded to nearest: the norms add up to S, and neither sum exceeds 2S |
| other | 0.5, and 1% of the total | the low parts' products come first, below 2⁻¹⁰P; subnormal factors count as 2⁻¹⁴ |

**One product.** Rounding to float16 displaces each point by at most 2⁻¹¹ of its norm, plus 2⁻²⁵ per subnormal
coordinate. The distance between the displaced points has the truncation error of a single chunk of the whole width,
and the errors of the last two rows of the table.
"""

import math
from typing import NamedTuple

from torch import Tensor

from torch_corrmetrics._engine.neighbors import error_bounds
from torch_corrmetrics._engine.neighbors.error_bounds import ErrorBound


class TensorCoreModel(NamedTuple):
    """How one generation of tensor cores accumulates."""

    block_size: int
    extra_bits: int

    @property
    def error_per_product(self) -> float:
        """The bound on the truncation error, in units of uP."""
        return ((self.block_size - 1) / 2**self.extra_bits + 1) / self.block_size


AMPERE = TensorCoreModel(block_size=8, extra_bits=1)  # also Ada; the least accurate that the backend supports
HOPPER = TensorCoreModel(block_size=16, extra_bits=2)


def get_model(capability: tuple[int, int]) -> TensorCoreModel:
    """Return the least accurate model, except for the H100 and H200, on which the tighter bound has been tested."""
    return HOPPER if capability == (9, 0) else AMPERE


def bound_split_product_error(model: TensorCoreModel, width: int, chunk_width: int) -> tuple[float, float]:
    """Return `(relative_error, absolute_error)`: a distance errs by at most `relative_error·S + absolute_error`."""
    relative_error = 1.01 * 2**-23 * (10 + model.error_per_product * chunk_width + width / chunk_width / 2)
    return relative_error, width * 2**-20


def bound_single_product_error(model: TensorCoreModel, width: int, squared_norms: Tensor) -> ErrorBound:
    """Return the error bound of one float16 product, given the squared norms of the rounded rows."""
    norms = squared_norms.double().sqrt()
    relative_displacement = 1.01 * 2**-11
    displacements = relative_displacement * norms + math.sqrt(width) * 2**-24
    rounding = error_bounds.bound_quantization_error(displacements, norms, relative_displacement)
    truncation = error_bounds.bound_product_error(
        norms, 1.01 * 2**-23 * (4 + model.error_per_product * width), width * 2**-20
    )
    return ErrorBound(
        rounding.constant + truncation.constant,
        rounding.root + truncation.root,
        rounding.relative + truncation.relative,
    )
