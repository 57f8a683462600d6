"""How large a gradient error rounding can cause, by dtype. It is imported before torch, so it must not import torch."""

from typing import NamedTuple


class Errors(NamedTuple):
    """Relative errors of a gradient."""

    usual: float  # an error up to this is certainly rounding
    most: float  # an error above this is certainly not


# The most precise dtype comes first. With convolutions, a float32 big batch is itself up to 2e-4 from float64.
ERRORS = {
    "float64": Errors(1e-10, 1e-10),
    "float32": Errors(1e-4, 1e-3),
    "float16": Errors(1e-2, 3e-2),
    "bfloat16": Errors(2e-2, 6e-2),
}
# A running sum of this many terms is about 1% off (lesson 07). float16 has three more bits, so 8 times as many.
LONG_SUM = {"bfloat16": 64, "float16": 512}
