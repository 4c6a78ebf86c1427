"""Every format hands a read's hints on to the cache."""

import numpy as np
import pytest

from headrace import StreamingDataset, TokensLoader
from headrace.storage.cache.frames import CachedFrames
from headrace.storage.hints import ReadHints
from tests.formats.catalogue import FORMATS
from tests.samples import write

LAYOUTS = FORMATS | {
    "native": (lambda folder: write(folder, ["a", "b"]), None),
    "native blocks": (lambda folder: write(folder, [np.arange(9)]), TokensLoader(4)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_hints_reach_the_cache(tmp_path, monkeypatch, name):
    write_data, blocks = LAYOUTS[name]
    write_data(tmp_path)
    dataset = StreamingDataset(f"local:{tmp_path}", item_loader=blocks and TokensLoader(blocks.block_size))
    hints, seen, bring = ReadHints(read_around=123), [], CachedFrames.bring

    def noting(self, frames, given, **named):
        seen.append(given)
        return bring(self, frames, given, **named)

    monkeypatch.setattr(CachedFrames, "bring", noting)
    dataset._headrace_source.read(np.arange(2), hints)
    assert hints in seen
