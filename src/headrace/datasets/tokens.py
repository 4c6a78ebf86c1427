"""`TokensLoader`: how documents of tokens are written and read."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.arguments import one_of, optional_number, whole_number
from headrace.errors import HeadraceError, brief

MAX_PACKED_BLOCK_SIZE = 1 << 24
_IGNORED_LABEL = -100  # What torch's and Hugging Face's losses leave out.


@dataclass(frozen=True)
class TokensLoader:
    """Marks a dataset as documents of tokens, for `optimize` and for `StreamingDataset`.

    Args:
        block_size: When reading, the number of tokens in a sample. Blocks run across documents, so only the
            dataset's last partial block goes unused. Without it, a sample is a whole document.
        boundaries: When reading, also give each block's `position_ids` and `document_ids`. It is off by default,
            since they take longer to make than the tokens do.
        packing: With "best_fit", `optimize` packs whole documents into blocks of `block_size` and pads the rest.
            By default documents lie end to end, which needs no padding and leaves the block size open.
        too_long: What packing does with a document that is longer than a block: "split", "truncate" or "drop". The
            default, "split", loses no token.
        pad_values: The token that packing pads with, or one for each column, as in
            `{"input_ids": 0, "labels": -100}`. By default it is 0, but -100 for a column named `labels`, so that the
            loss leaves padding out. Unsigned labels then become int64.

    Example:
        >>> block = StreamingDataset("documents", item_loader=TokensLoader(6, boundaries=True))[0]
        >>> block["input_ids"].tolist(), block["position_ids"].tolist()
        ([1, 2, 2, 3, 3, 3], [0, 0, 1, 0, 1, 2])
    """

    __module__ = "headrace"  # Checkpoints may pickle it, so its stored name must outlive this file.

    block_size: int | None = None
    _: KW_ONLY
    boundaries: bool = False
    packing: str | None = None
    too_long: str = "split"
    pad_values: int | Mapping[str, int] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "block_size", optional_number("block_size", self.block_size))
        one_of("packing", self.packing, (None, "best_fit"))
        one_of("too_long", self.too_long, ("split", "truncate", "drop"))
        pads = self.pad_values
        if pads is not None:
            checked = {key: _token(pad) for key, pad in pads.items()} if isinstance(pads, Mapping) else _token(pads)
            object.__setattr__(self, "pad_values", checked)
        if self.packing is None and (self.too_long != "split" or self.pad_values not in (None, 0)):
            raise HeadraceError('too_long and pad_values only apply to packing. Add packing="best_fit".')
        if self.packing and (self.block_size is None or self.block_size > MAX_PACKED_BLOCK_SIZE):
            raise HeadraceError(
                f"Packing needs a block_size of at most {MAX_PACKED_BLOCK_SIZE:,}, "
                'as in TokensLoader(2048, packing="best_fit").'
            )


def needs_signed_labels(packing: TokensLoader) -> bool:
    pads = packing.pad_values
    return pads is None or (isinstance(pads, Mapping) and "labels" not in pads)


def pads_for(packing: TokensLoader, dtypes: Mapping[str | None, Any]) -> dict[str | None, NDArray[Any]]:
    """The padding of each field, in the dtype that its blocks have. Bare tokens are under None."""
    given, keys, pads = packing.pad_values, list(dtypes), {}
    if isinstance(given, Mapping) and not set(keys) - {"labels"} <= set(given) <= set(keys):
        wanted = "a single number" if keys == [None] else f"a value for each of {brief(keys)}"
        raise HeadraceError(f"pad_values has the keys {brief(list(given))}, but these documents need {wanted}.")
    for key in keys:
        dtype, pad = np.dtype(dtypes[key]), given.get(str(key)) if isinstance(given, Mapping) else given
        if pad is None:
            pad = _IGNORED_LABEL if key == "labels" and dtype.kind in "iu" else 0
            dtype = np.dtype(np.int64) if pad and dtype.kind == "u" else dtype
        if dtype.kind in "iu" and not np.iinfo(dtype).min <= pad <= np.iinfo(dtype).max:
            raise HeadraceError(
                f"The pad value {pad} does not fit the tokens ({'' if key is None else f'{key!r}: '}{dtype}). "
                "Choose another, or give the tokens a wider dtype."
            )
        pads[key] = np.array(pad, dtype)
    return pads


def _token(value: object) -> int:
    return whole_number("A pad value", value, least=-(2**63))
