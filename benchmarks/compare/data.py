"""The datasets. Each sample is a function of its id, so whatever a loader delivers can be checked."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

BLOCK, VOCABULARY = 2049, 50_257
PARTS = 40


@cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, 1 << 24, np.uint8)


@cache
def _text() -> np.ndarray:
    """Tokens with the skewed frequencies of language, so that they compress about as real ones do."""
    return (np.random.default_rng(0).zipf(1.15, 1 << 22) % VOCABULARY).astype(np.int32)


@cache
def _floats() -> np.ndarray:
    return np.random.default_rng(0).random(1 << 20, np.float32)


def _stretch(values: np.ndarray, number: int, length: int) -> np.ndarray:
    start = number * 2_654_435_761 % (len(values) - length)
    return values[start : start + length]


def block(number: int) -> np.ndarray:
    tokens = _stretch(_text(), number, BLOCK).copy()
    tokens[:2] = divmod(number, VOCABULARY)
    return tokens


def row(number: int) -> dict[str, Any]:
    caption = f"a photograph of object number {number}, seen from the left"
    return {"id": number, "label": number % 1000, "x": _stretch(_floats(), number, 32), "caption": caption}


def blob(number: int) -> dict[str, Any]:
    return {"data": _stretch(_noise(), number, 60_000 + number * 7919 % 100_000).tobytes(), "id": number}


@cache
def _jpeg(number: int) -> bytes:
    """Smooth shapes under shuffling, at about the size of an ImageNet file."""
    shapes = Image.fromarray(_stretch(_noise(), number, 25 * 19 * 3).reshape(19, 25, 3)).resize((500, 375))
    shuffling = _stretch(_noise(), number + 1, 375 * 500 * 3).reshape(375, 500, 3) // 6
    file = io.BytesIO()
    Image.fromarray(np.asarray(shapes) // 6 * 5 + shuffling).save(file, "JPEG", quality=92)
    return file.getvalue()


def photo(number: int) -> dict[str, Any]:
    return {"data": _jpeg(number % 64), "id": number}


def clip(number: int) -> dict[str, Any]:
    return {"frames": {str(frame): _jpeg((number + frame) % 64) for frame in range(8)}, "id": number}


def warm_up() -> None:
    """Make the raw material before any clock starts."""
    block(0), row(0), blob(0), [_jpeg(number) for number in range(64)]


@dataclass(frozen=True)
class Data:
    name: str
    make: Callable[[int], Any]
    count: int
    batch_size: int
    zstd: bool = False
    as_images: bool = False

    @property
    def is_tokens(self) -> bool:
        return self.make is block

    def part(self, number: int) -> Iterator[Any]:
        return map(self.make, range(self.count * number // PARTS, self.count * (number + 1) // PARTS))

    def ids_in(self, batch: Any) -> np.ndarray:
        if self.is_tokens:
            tokens = np.asarray(batch)
            return tokens[:, 0] * VOCABULARY + tokens[:, 1]
        return np.array(batch["id"])

    def check(self, batch: Any) -> None:
        """Compare a whole batch with what was written."""
        for place, number in enumerate(self.ids_in(batch).tolist()):
            written = self.make(number)
            if self.is_tokens:
                same = np.array_equal(batch[place], written)
            elif self.make is photo:
                same = np.abs(np.asarray(batch["data"][place], int) - crop(open_jpeg(written["data"]))).mean() < 2
            elif self.make is clip:
                same = np.array_equal(batch["frames"][place], decode_clip(written)["frames"])
            else:
                same = all(np.array_equal(batch[key][place], value) for key, value in written.items())
            if not same:
                raise AssertionError(f"Sample {number} of {self.name} is not what was written.")

    @property
    def transform(self) -> Callable[[Any], Any] | None:
        if self.make is photo:
            return crop_image if self.as_images else decode_photo
        return decode_clip if self.make is clip else None


def open_jpeg(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data))


def crop(image: Any) -> np.ndarray:
    """224 by 224 pixels, from a PIL image or from the tensor that LitData decodes to."""
    if isinstance(image, Image.Image):
        return np.array(image.crop((0, 0, 224, 224)))
    return np.ascontiguousarray(image[:, :224, :224].permute(1, 2, 0))


def decode_photo(sample: Any) -> dict[str, Any]:
    return {"data": crop(open_jpeg(sample["data"])), "id": sample["id"]}


def crop_image(sample: Any) -> dict[str, Any]:
    return {"data": crop(sample["data"]), "id": sample["id"]}


def decode_clip(sample: Any) -> dict[str, Any]:
    return {"frames": np.stack([crop(open_jpeg(frame)) for frame in sample["frames"].values()]), "id": sample["id"]}


DATASETS = {
    data.name: data
    for data in (
        Data("tokens", block, 100_000, 32),
        Data("tokens-zstd", block, 100_000, 32, zstd=True),
        Data("dicts", row, 300_000, 256),
        Data("bytes", blob, 8000, 64),
        Data("jpegs", photo, 6000, 64),
        Data("images", photo, 6000, 64, as_images=True),
        Data("video", clip, 384, 64),
    )
}
