"""The datasets. Each sample is a function of its id, so whatever a loader delivers can be checked."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
from PIL import Image

BLOCK, VOCABULARY = 2049, 50_257
PARTS = 40
SIDE = 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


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


def _cuts(number: int) -> list[int]:
    """Where the block's documents start, after the first. They have 512 tokens on average."""
    return sorted({2 + number * prime % (BLOCK - 2) for prime in (7919, 104_729, 1_299_709)})


def row(number: int) -> dict[str, Any]:
    caption = f"a photograph of object number {number}, seen from the left"
    return {"id": number, "label": number % 1000, "x": _stretch(_floats(), number, 32), "caption": caption}


def blob(number: int) -> dict[str, Any]:
    return {"data": _stretch(_noise(), number, 60_000 + number * 7919 % 100_000).tobytes(), "id": number}


@cache
def _jpeg(number: int, width: int = 500, height: int = 375) -> bytes:
    """Smooth shapes under noise, by default at about the size of an ImageNet file."""
    shapes = Image.fromarray(_stretch(_noise(), number, 25 * 19 * 3).reshape(19, 25, 3)).resize((width, height))
    noise = _stretch(_noise(), number + 1, height * width * 3).reshape(height, width, 3) // 6
    file = io.BytesIO()
    Image.fromarray(np.asarray(shapes) // 6 * 5 + noise).save(file, "JPEG", quality=92)
    return file.getvalue()


def photo(number: int) -> dict[str, Any]:
    return {"data": _jpeg(number % 64), "id": number}


def clip(number: int) -> dict[str, Any]:
    return {"frames": {str(frame): _jpeg((number + frame) % 64) for frame in range(8)}, "id": number}


def small_clip(number: int) -> dict[str, Any]:
    return {"frames": {str(frame): _jpeg((number + frame) % 64, 340, 256) for frame in range(8)}, "id": number}


def _tint(number: int) -> int:
    """How much more red than blue a photograph has, which any crop of it shows."""
    return number % 8 * 12 - 42


@cache
def _photograph(number: int) -> bytes:
    """The longer side is log-uniform from 256 to 2,000 pixels. There is detail at every scale, as in a real one."""
    longer = round(256 * (2000 / 256) ** (number * 37 % 128 / 127))
    width, height = (longer, longer * 3 // 4) if number % 4 else (longer * 3 // 4, longer)
    rng, pixels = np.random.default_rng(number), np.zeros((height, width), np.float32)
    for scale, strength in ((1, 4), (2, 6), (4, 8), (16, 14), (64, 20)):
        detail = strength * rng.standard_normal((height // scale, width // scale), np.float32)
        pixels += np.asarray(Image.fromarray(detail).resize((width, height), Image.Resampling.BICUBIC))
    colours = pixels[..., None] + np.float32([128 + _tint(number) / 2, 128, 128 - _tint(number) / 2])
    Image.fromarray(colours.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def photograph(number: int) -> dict[str, Any]:
    return {"data": _photograph(number % 128), "id": number}


def tensor(number: int) -> dict[str, Any]:
    return {"data": np.full((3, SIDE, SIDE), number % 128, np.float32), "id": number}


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
    as_documents: bool = False

    @property
    def is_tokens(self) -> bool:
        return self.make is block

    def part(self, number: int) -> Iterator[Any]:
        numbers = range(self.count * number // PARTS, self.count * (number + 1) // PARTS)
        if self.as_documents:
            return chain.from_iterable(np.split(block(each), _cuts(each)) for each in numbers)
        return map(self.make, numbers)

    def ids_in(self, batch: Any) -> np.ndarray:
        if self.is_tokens:
            tokens = np.asarray(batch["input_ids"] if isinstance(batch, dict) else batch)
            return tokens[:, 0] * VOCABULARY + tokens[:, 1]
        if self.make is tensor:
            # A value from every page, as a copy to a device would read. Memory that is newly mapped pays for that.
            assert (batch["data"].flatten(1)[:, ::1024] == batch["id"][:, None] % 128).all()
        return np.array(batch["id"])

    def check(self, batch: Any) -> None:
        """Compare a whole batch with what was written."""
        for place, number in enumerate(self.ids_in(batch).tolist()):
            got = {key: each[place] for key, each in batch.items()} if isinstance(batch, dict) else batch[place]
            if not self._is_right(got, number):
                raise AssertionError(f"Sample {number} of {self.name} is not what was written.")

    def _is_right(self, got: Any, number: int) -> bool:
        if self.make is photograph:
            pixels = np.asarray(got["data"])
            red, _, blue = 255 * (pixels.mean((1, 2)) * STD + MEAN)
            return (pixels.shape, pixels.dtype) == ((3, SIDE, SIDE), np.float32) and abs(red - blue - _tint(number)) < 5
        written = self.make(number)
        if self.is_tokens and isinstance(got, dict):
            documents = np.searchsorted(_cuts(number), np.arange(BLOCK), "right")
            positions = np.arange(BLOCK) - np.array([0, *_cuts(number)])[documents]
            written = {"input_ids": written, "document_ids": documents, "position_ids": positions}
        elif self.is_tokens:
            return np.array_equal(got, written)
        elif self.make is photo:
            return np.abs(np.asarray(got["data"], int) - crop(open_jpeg(written["data"]))).mean() < 2
        elif self.transform:
            written = self.transform(written)
        return all(np.array_equal(got[key], value) for key, value in written.items())

    @property
    def transform(self) -> Callable[[Any], Any] | None:
        """What every library must do to a sample before it can be collated."""
        if self.make is photo:
            return crop_image if self.as_images else decode_photo
        return {clip: decode_clip, small_clip: decode_clip, photograph: usual_recipe}.get(self.make)


def unchanged(sample: Any) -> Any:
    return sample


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


@cache
def _usual_steps() -> Any:
    import torch
    from torchvision.transforms import v2

    crop_and_flip = v2.RandomResizedCrop(SIDE, antialias=True), v2.RandomHorizontalFlip()
    normalize = v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)
    return v2.Compose([*crop_and_flip, v2.ToImage(), *normalize, v2.ToPureTensor()])


def usual_recipe(sample: Any) -> dict[str, Any]:
    """torchvision's ImageNet transforms, on the PIL image or the tensor that a library decodes to."""
    return {"data": _usual_steps()(sample["data"]), "id": sample["id"]}


DATASETS = {
    data.name: data
    for data in (
        Data("tokens", block, 100_000, 32),
        Data("tokens-zstd", block, 100_000, 32, zstd=True),
        Data("documents", block, 100_000, 32, as_documents=True),
        Data("dicts", row, 300_000, 256),
        Data("bytes", blob, 8000, 64),
        Data("jpegs", photo, 2048, 64),
        Data("images", photo, 2048, 64, as_images=True),
        Data("video", clip, 384, 64),
        Data("clips", small_clip, 5000, 64),
        Data("imagenet", photograph, 1024, 64, as_images=True),
        Data("tensors", tensor, 2048, 64),
    )
}
