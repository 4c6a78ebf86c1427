"""Datasets written by several releases of the real tools, with the values that went in. They are kept elsewhere."""

import hashlib
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
import torch

from headrace import HeadraceError, TokensLoader
from headrace.formats.reader import ListCell
from tests.formats.checks import everything, shuffled_with_resume, snapshot

FOLDER = Path(__file__).parents[2] / ".." / "shared" / "formats" / "fixtures"
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/expected.json"))

pytestmark = pytest.mark.parametrize(
    "name", NAMES or [pytest.param("", marks=pytest.mark.skip(reason="the sample datasets are not on this machine"))]
)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def check(got, want):
    kind = want.get("$") if isinstance(want, dict) else None
    if kind == "array":
        values = got.view(torch.int16) if want["dtype"] == "bfloat16" else got
        assert (str(got.dtype).removeprefix("torch."), list(got.shape)) == (want["dtype"], want["shape"])
        assert sha256((values.numpy() if torch.is_tensor(values) else values).tobytes()) == want["sha256"]
    elif kind == "bytes":
        assert (type(got), sha256(got)) == (bytes, want["sha256"])
    elif kind == "tuple":
        assert type(got) is tuple
        check(list(got), want["items"])
    elif kind in ("float", "decimal"):
        assert repr(got) == repr((float if kind == "float" else Decimal)(want["text"]))
    elif kind == "image":
        assert (got.mode, got.size) == (want["mode"], (want["width"], want["height"]))
        if "file_sha256" in want:
            assert sha256(got.fp.getvalue()) == want["file_sha256"]
        else:
            assert sha256(got.convert("RGB").tobytes()) == want["rgb_sha256"]
    elif kind == "member":
        check(got, want["decoded"])
    elif isinstance(want, dict):
        assert sorted(map(str, got)) == sorted(want)
        for key, value in got.items():
            check(value, want[str(key)])
    elif isinstance(want, list):
        got = got.tolist() if isinstance(got, np.ndarray) else list(got) if isinstance(got, ListCell) else got
        assert (type(got), len(got)) == (list, len(want))
        for pair in zip(got, want, strict=True):
            check(*pair)
    else:
        assert repr(got.item() if isinstance(got, np.generic) else got) == repr(want)


def described(name):
    expected = json.loads((FOLDER / name / "expected.json").read_text())
    loader = TokensLoader(expected["block_size"]) if expected["block_size"] else None
    return FOLDER / name / "data", expected, {"item_loader": loader, "allow_pickle": expected["needs_pickle"]}


def check_everywhere(location, expected, options):
    check(everything(location, **options), expected["samples"])
    if "sequences" in expected:
        check(everything(location, **{**options, "item_loader": None}), expected["sequences"])
    if expected["needs_pickle"]:
        with pytest.raises(HeadraceError, match="allow_pickle=True"):
            everything(location, **{**options, "allow_pickle": False})


def check_shuffled(location, expected, options):
    seen = shuffled_with_resume(location, **options)
    assert len({index for index, _ in seen}) == len(seen) == expected["count"] // 3 * 3
    for index, sample in seen:
        check(sample, expected["samples"][index])


def test_from_a_folder(name):
    folder, expected, options = described(name)
    before = snapshot(folder)
    check_everywhere(folder, expected, options)
    if expected["count"] >= 6:
        check_shuffled(folder, expected, options)
    assert snapshot(folder) == before


@pytest.mark.s3
def test_from_s3(name, s3_folder):
    folder, expected, options = described(name)
    before = set(s3_folder.upload(folder).store().list())
    options["storage_options"] = s3_folder.storage_options
    check_everywhere(s3_folder.url, expected, options)
    if expected["count"] >= 18:
        check_shuffled(s3_folder.url, expected, options)
    assert set(s3_folder.store().list()) == before
