from decimal import Decimal

import numpy as np
import pytest
import torch

from headrace import HeadraceError, StreamingDataLoader
from tests.samples import assert_same


def test_a_tables_cells_keep_their_values_and_widths():
    columns = {
        "text": [None, "a"],
        "nothing": [None, None],
        "price": [Decimal("0.1"), None],
        "day": np.array(["2026-01-01", "NaT"], "datetime64[D]"),
        "span": np.array([[1, 2], [3, 4]], "timedelta64[ns]"),
        "weight": np.array([0.5, 2], np.float32),
    }
    (batch,) = StreamingDataLoader([{name: each[row] for name, each in columns.items()} for row in range(2)], 2)
    assert_same(batch, columns | {"weight": torch.tensor([0.5, 2])})


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"a": 1}, {"a": 2, "b": 3}], r"one has the keys \['a'\], another \['a', 'b'\]"),
        ([{"a": (1, 2)}, {"a": (1, 2, 3)}], r"sample\['a'\] can't be batched: its shape varies"),
        ([None, None], "it is a NoneType"),
    ],
)
def test_nothing_is_dropped_in_silence(samples, message):
    with pytest.raises(HeadraceError, match=message):
        list(StreamingDataLoader(samples, 2))
