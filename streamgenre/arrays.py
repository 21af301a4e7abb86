"""The analysis sample rate, and aliases for array types."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 16000
"""In Hz. Every source delivers mono audio at this rate."""

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
