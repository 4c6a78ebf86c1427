"""Folders of images by class, as `optimize`'s inputs and function."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, brief
from headrace.formats.common.images import require_pillow
from headrace.order.permutation import permute
from headrace.prepare.readers.finding import Found
from headrace.prepare.stages.samples import LeftOut
from headrace.prepare.stages.work import summary

# Naming the formats keeps files away from Pillow's plugins that run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_STORED_AS_THEY_ARE = ("JPEG", "MPO", "PNG", "WEBP")
_SPLITS = {"train", "training", "val", "valid", "validation", "test"}


def labelled_images(files: Sequence[Found], classes: list[str] | None, seed: int) -> tuple[list[Any], list[str]]:
    """Inputs in a random order, and the names of the classes by number. `classes` are another dataset's."""
    require_pillow()
    if loose := next((each for each in files if "/" not in each.name), None):
        raise HeadraceError(
            f"{brief(str(loose.file))} has no class. Give a folder that holds one folder of images for each class."
        )
    names = [each.name.partition("/")[0] for each in files]
    found = sorted(set(names))
    if {name.lower() for name in found} <= _SPLITS and any(each.name.count("/") > 1 for each in files):
        raise HeadraceError(f"The folders {brief(found)} look like splits, not classes. Give one of them as the input.")
    labels = {name: label for label, name in enumerate(classes or found)}
    if unknown := [name for name in found if name not in labels]:
        raise HeadraceError(f"The dataset in --classes-from has no class {brief(unknown[0])}, only {brief(classes)}.")
    order = permute(np.arange(len(files)), len(files), seed % 2**64).tolist()
    return [(files[n].file, brief(str(files[n].file)), labels[names[n]]) for n in order], list(labels)


def image_sample(item: tuple[Path, str, int]) -> Iterator[Any]:
    path, shown, label = item
    try:
        image = _in_rgb(path.read_bytes())
    except Exception as error:  # Pillow's decoders raise many kinds.
        unknown = isinstance(error, require_pillow().UnidentifiedImageError)
        reason = "its content is in no known format" if unknown else brief(summary(error))
        yield LeftOut(shown, f"it can't be read as an image: {reason}. Replace or remove it.")
    else:
        yield {"image": image, "label": label}


def _in_rgb(file: bytes) -> Any:
    """An image that is still undecoded, so that its file is what gets stored."""
    pillow = require_pillow()
    pillow.init()
    formats = [name for name in _FORMATS if name in pillow.OPEN]
    image = pillow.open(io.BytesIO(file), formats=formats)
    image.load()  # A damaged file must fail now, and not in the middle of training.
    if image.mode != "RGB" or image.format not in _STORED_AS_THEY_ARE:
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
            image = pillow.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        # A palette with transparency can only be converted by way of RGBA.
        converted = (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
        converted.info.clear()
        converted.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        file = buffer.getvalue()
    return pillow.open(io.BytesIO(file), formats=formats)
