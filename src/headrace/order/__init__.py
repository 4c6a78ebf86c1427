"""Which sample comes at which position: pure functions in NumPy, with no table per sample.

Checkpoints rest on every result here. A change to any of them needs a new `ORDER_VERSION`, beside the old one.
"""

import numpy as np
from numpy.typing import NDArray

ORDER_VERSION = 2

Ints = NDArray[np.int64]
