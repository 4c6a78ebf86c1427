"""How a state describes one source. See docs/specification.md."""

import base64
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from headrace.datasets.sources import Source, StoredSource
from headrace.formats.reader import Pin
from headrace.order.mixing import MIX_LANES
from headrace.order.recut import Recut
from headrace.order.shuffle import ResolvedShuffle
from headrace.order.streams import Stretch, Track
from headrace.order.views import LONGEST_BLOCK, SplitBlocks
from headrace.system.tables import digest_of

_OPTIONAL_KEYS = ("removed_at", "contents", "stamp", "max_blocks", "excluded", "recut")


@dataclass(frozen=True, kw_only=True)
class SavedSource:
    name: str | None
    fingerprint: str
    segments: int
    form: str
    pin: Pin | None
    track: Track
    contents: str = ""
    """Empty for native data, and in the states of release 0.1."""
    stamp: str = field(default="", compare=False, repr=False)
    """Only for loose files. Ranks that read their own copies have different ones, and still agree."""
    max_blocks: Sequence[int] = ()
    """For each split in `form`. Release 0.1 saved none."""
    excluded: tuple[int, str] | None = None
    """The count of its excluded samples, and a digest of their indices."""

    @staticmethod
    def of(source: Source, track: Track) -> "SavedSource":
        return SavedSource(
            name=source.name,
            fingerprint=source.fingerprint(),
            segments=len(source.segments),
            form=source.form,
            pin=source.pin,
            track=track,
            contents=source.contents(),
            stamp=source.reader.stamp if isinstance(source, StoredSource) else "",
            max_blocks=tuple(split.max_block for split in splits_of(source)),
            excluded=(len(source.excluded), digest_of(source.excluded.values)) if source.excluded else None,
        )

    def blocks_of_splits(self) -> Sequence[int]:
        return self.max_blocks or [LONGEST_BLOCK] * self.form.count("split(")

    @property
    def label(self) -> str:
        return (
            f"an unnamed source of {self.track.stretches[-1].size:,} samples" if self.name is None else repr(self.name)
        )


def splits_of(source: Source) -> Sequence[SplitBlocks]:
    return source.view.splits if isinstance(source, StoredSource) else ()


def source_to_json(source: SavedSource) -> dict[str, Any]:
    track = source.track
    drawn: Any = track.drawn
    if not isinstance(drawn, int):
        offsets = (np.array(drawn) - min(drawn)).astype("<u4")
        drawn = [min(drawn), base64.b64encode(zlib.compress(offsets.tobytes(), 9)).decode()]
    saved = {key: value for key, value in vars(source).items() if key != "track"} | vars(track) | {"drawn": drawn}
    saved.pop("rest", None)
    return {key: value for key, value in saved.items() if value not in (None, "", ()) or key not in _OPTIONAL_KEYS}


def source_from_json(saved: dict[str, Any]) -> SavedSource:
    stretches = tuple(
        Stretch(first, start, size, shuffling and ResolvedShuffle(*shuffling))
        for first, start, size, shuffling in saved.pop("stretches")
    )
    track = Track(
        key=saved.pop("key"), stretches=stretches, weight=saved.pop("weight"), removed_at=saved.pop("removed_at", None)
    )
    if recut := saved.pop("recut", None):
        track = replace(track, recut=Recut(*recut)._replace(shuffling=recut[-1] and ResolvedShuffle(*recut[-1])))
    drawn = saved.pop("drawn")
    if not isinstance(drawn, int):
        packed = zlib.decompressobj().decompress(base64.b64decode(drawn[1]), 4 * MIX_LANES)
        drawn = tuple(drawn[0] + offset for offset in np.frombuffer(packed, "<u4", MIX_LANES).tolist())
    pin, saved["max_blocks"] = saved.pop("pin"), tuple(saved.get("max_blocks", ()))
    saved["excluded"] = tuple(saved["excluded"]) if "excluded" in saved else None
    return SavedSource(**saved, pin=pin and Pin(*pin), track=replace(track, drawn=drawn))
