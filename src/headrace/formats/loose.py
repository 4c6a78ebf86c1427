"""Pictures that lie in folders by class."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, brief
from headrace.formats.common.faults import BadFileError
from headrace.formats.common.images import KEPT_AS_THEY_CAME, image_file, open_image, require_pillow

_SPLITS = {"train", "training", "val", "valid", "validation", "test"}


def class_names(names: Sequence[str]) -> list[str]:
    """The top folder of each picture."""
    if loose := next((name for name in names if "/" not in name), None):
        raise HeadraceError(
            f"{brief(loose)} has no class. Give a folder that holds one folder of images for each class."
        )
    classes = [name.partition("/")[0] for name in names]
    if {name.lower() for name in classes} <= _SPLITS and any(name.count("/") > 1 for name in names):
        found = brief(sorted(set(classes)))
        raise HeadraceError(f"The folders {found} look like splits, not classes. Give one of them as the input.")
    return classes


def picture(file: bytes, *, keep_mode: bool) -> Any:
    """In RGB, or in its own mode. It is still undecoded, so that a file and not its pixels is what gets stored."""
    pillow = require_pillow()
    try:
        image = open_image(file)
        image.load()  # A damaged file must fail now, and not in the middle of training.
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        unknown = isinstance(error, pillow.UnidentifiedImageError)
        reason = "its content is in no known format" if unknown else brief(error)
        raise BadFileError(f"it can't be read as an image: {reason}. Replace or remove it.") from None
    if image.mode != "RGB" and not keep_mode:
        return open_image(image_file(_in_rgb(image)))
    return open_image(file if image.format in KEPT_AS_THEY_CAME else image_file(image))


def _in_rgb(image: Any) -> Any:
    notes = {key: value for key, value in image.info.items() if key == "exif"}
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        # 8 bits do for a picture that reaches into the upper half of 16 bits, or was made from one of 8 bits.
        fits = 0 <= values.min() <= values.max() < 1 << 16 and (values.max() >= 1 << 15 or not (values % 257).any())
        if image.mode == "F" or not fits:
            raise BadFileError(
                f"its values, from {values.min()} to {values.max()} in mode {image.mode}, would be lost in 8-bit RGB. "
                "Add --keep-mode to store every picture in its own mode."
            )
        image = require_pillow().fromarray((values >> 8).astype(np.uint8))
    # A palette with transparency can only be converted by way of RGBA.
    converted = (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
    converted.info = notes
    return converted
