"""The manual's recipe, which decodes at a reduced size, against a crop of the fully decoded picture."""

import io

import numpy as np
import pytest
from PIL import Image

from headrace import StreamingDataLoader, StreamingDataset, get_sample_info
from tests.samples import write
from tests.test_docs import ROOT, code_in


def picture(width, height, mode, kind):
    colours = np.random.default_rng(width).integers(0, 256, (6, 7, 3), np.uint8)
    image = Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC).convert(mode)
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize(("mode", "kind"), [("RGB", "JPEG"), ("L", "JPEG"), ("CMYK", "JPEG"), ("P", "PNG")])
def test_it_gives_the_crop_of_the_whole_picture(tmp_path, mode, kind):
    recipe = {}
    exec(code_in(ROOT / "docs/images.md")[0], recipe)
    files = [picture(*size, mode, kind) for size in [(1999, 1501), (333, 1203), (2001, 90), (50, 40), (1001, 999)]]
    path = write(tmp_path, [Image.open(io.BytesIO(file)) for file in files])

    def plainly(_):
        info = get_sample_info()
        image = Image.open(io.BytesIO(files[info.index])).convert("RGB")
        left, top, across, down = recipe["random_box"](*image.size, info.rng)
        pixels = np.array(image.resize((224, 224), Image.Resampling.BILINEAR, (left, top, left + across, top + down)))
        pixels = pixels[:, ::-1] if info.rng.random() < 0.5 else pixels
        return ((pixels / 255 - recipe["MEAN"].numpy()) / recipe["STD"].numpy()).transpose(2, 0, 1)

    fast = StreamingDataset(path, transform=recipe["crop_and_flip"])
    fast = StreamingDataLoader(fast, 5, batch_transform=recipe["normalize"])
    plain = StreamingDataLoader(StreamingDataset(path, transform=plainly), 5)
    for _ in range(4):
        (ours,), (expected,) = fast, plain
        assert (ours - expected).abs().mean((1, 2, 3)).max() < 0.03
