"""Tensors to and from NumPy. The only module below the datasets that imports torch, and only on meeting a tensor."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SHARED_WITH_NUMPY = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
)
# Types that NumPy lacks travel as integers of the same width.
_CARRIERS = {
    "bfloat16": "int16",
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"], "int8"),
}
TENSOR_DTYPES = {name: np.dtype(_CARRIERS.get(name, name)) for name in [*_SHARED_WITH_NUMPY.split(), *_CARRIERS]}
"""Each torch dtype that can be stored, and the NumPy dtype that holds its bytes."""


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def from_tensor(tensor: Any) -> tuple[NDArray[Any], str] | None:
    """A tensor's values and the name of its dtype, or None if it isn't a dense tensor of a known dtype."""
    import torch

    name = str(tensor.dtype).removeprefix("torch.")
    if name not in TENSOR_DTYPES or tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return None
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    return (tensor.view(getattr(torch, _CARRIERS[name])) if name in _CARRIERS else tensor).numpy(), name


def to_tensor(values: NDArray[Any], dtype: str) -> Any:
    """A tensor that takes over the array's memory."""
    import torch

    tensor = torch.from_numpy(values)
    return tensor.view(getattr(torch, dtype)) if dtype in _CARRIERS else tensor
