"""The saved form of a position. See docs/specification.md.

Only plain values, so that a checkpoint loads with `weights_only`. Always the same keys, because
`torch.distributed.checkpoint` fills a template: all that varies in shape is in one string.
"""

import json
import zlib
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from headrace.arguments import whole_number
from headrace.datasets.saved import SavedSource, source_from_json, source_to_json
from headrace.datasets.sources import Kind
from headrace.datasets.weights import WeightPlan
from headrace.errors import HeadraceError, brief
from headrace.order import ORDER_VERSION
from headrace.order.schedule import Filling, Position
from headrace.order.shaped import Ramp, size_at
from headrace.order.views import SPLIT_BLOCK
from headrace.order.weighted import Stage
from headrace.standby import CHECKPOINT_KEY

STATE_VERSION = 2
MAX_COUNT = 1 << 58
_LATER_PACE_KEYS = ("drop_unit", "sample_limit", "rewinds", "ramp", "sizes")
_POSITION_KEYS = ("epoch", "offset", "step", "drawn", "skipped")

Counts = tuple[tuple[int, int, int], ...]
"""For each source: its track's key, its samples and its tokens."""


class Pace(NamedTuple):
    """How steps use up samples. All zero until a step has been taken."""

    global_batch: int = 0
    steps_per_epoch: int = 0
    drop_last: bool = False
    drop_unit: int = 0
    sample_limit: int = 0
    rewinds: bool = False
    """As in a `Schedule`. These three are zero unless the first three can't describe an epoch."""
    ramp: Ramp = ()
    sizes: tuple[int, ...] = ()
    """Of the buckets."""

    def size_at(self, step: int) -> int:
        return size_at(self.ramp, step) if self.ramp else self.global_batch


class Staging(NamedTuple):
    """Weights that change along the way. Each list of them has one for every saved source."""

    plan: WeightPlan
    stages: tuple[Stage, ...]
    basis: str = ""
    """With buckets: a digest of what the stages ahead were placed by."""


class SavedBuckets(NamedTuple):
    by: str | None
    """None for the source, and empty for a function or an array."""
    labels: tuple[str, ...]
    """A hash of what is in each bucket."""
    bounds: Sequence[float] | None
    budget: float | None
    """If that chose the bounds."""
    columns: tuple[tuple[int, int, str], ...]
    """For each source: its track's key, its rows, and a digest of their values."""


class Anchor(NamedTuple):
    """The latest position at which anything changed. Every step since can be computed from it."""

    position: Position = Position()
    pace: Pace = Pace()


@dataclass(frozen=True, kw_only=True)
class Mix:
    """What is being read. It stays the same from one resume that changes something to the next."""

    kind: Kind
    epoch_size: int
    stage: int
    sources: Sequence[SavedSource]
    """The catalog's sources in its order, and then those that were removed."""
    staging: Staging | None = None
    buckets: SavedBuckets | None = None

    @property
    def stages(self) -> Sequence[Stage]:
        return self.staging.stages if self.staging else ()


@dataclass(frozen=True, kw_only=True)
class State:
    seed: int
    position: Position
    anchor: Anchor
    mix: Mix
    order: int
    merged: int = 0
    """How far the count of planned steps is ahead of `position.step`, after accumulation that changed."""
    stand_ins: bool = False
    """Whether excluded samples had stand-ins even in stored order."""
    seen: Counts | None = None

    def to_dict(self) -> dict[str, Any]:
        mix = {**vars(self.mix), "sources": [source_to_json(source) for source in self.mix.sources]}
        pace = self.anchor.pace._asdict()
        later = {key: pace.pop(key) for key in _LATER_PACE_KEYS} | {"merged": self.merged, "stand_ins": self.stand_ins}
        later |= {key: mix.pop(key) for key in ("staging", "buckets")}
        later |= {"filling": _filling_to_json(self.position), "anchor_filling": _filling_to_json(self.anchor.position)}
        mix |= {key: value for key, value in later.items() if value}
        mix |= {"seen": self.seen} if self.position.step and self.seen is not None else {}
        return {
            "version": STATE_VERSION,
            "order_version": self.order,
            "seed": self.seed,
            **dict(zip(_POSITION_KEYS, self.position, strict=False)),
            "anchor": dict(zip(_POSITION_KEYS, self.anchor.position, strict=False)) | pace,
            "sources": json.dumps(mix, separators=(",", ":"), ensure_ascii=False),
        }

    @staticmethod
    def from_dict(state: Any) -> "State":
        """Its values are not checked: `checked_state` does that."""
        for outer in ("stateful_callbacks", CHECKPOINT_KEY):  # The first is of Hugging Face's Trainer.
            state = state.get(outer, state) if isinstance(state, Mapping) else state
        state = _only_loader_in(state)
        if not isinstance(state, Mapping) or "order_version" not in state:
            raise HeadraceError(
                f"This is not the state of a headrace loader: {brief(state)}. "
                "Pass what state_dict() returned, or a whole checkpoint of a Trainer that used headrace."
            )
        try:
            for key, known in (("version", STATE_VERSION), ("order_version", ORDER_VERSION)):
                if whole_number(f"The state's {key}", state[key]) > known:
                    raise HeadraceError(
                        f"This state has {key} {state[key]}, and this release knows up to {known}. Upgrade headrace."
                    )
            mix, anchor = json.loads(state["sources"]), state["anchor"]
            later = {key: _as_tuples(mix.pop(key)) for key in _LATER_PACE_KEYS if key in mix}
            if staging := _as_tuples(mix.get("staging")):
                mix["staging"] = Staging(
                    WeightPlan(*staging[0]), tuple(Stage(*each) for each in staging[1]), staging[2]
                )
            if buckets := _as_tuples(mix.get("buckets")):
                mix["buckets"] = SavedBuckets(*buckets)
            pace = Pace(anchor["global_batch"], anchor["steps_per_epoch"], anchor["drop_last"], **later)
            return State(
                seed=state["seed"],
                order=int(state["order_version"]),
                position=_position_from(state, mix.pop("filling", None)),
                anchor=Anchor(_position_from(anchor, mix.pop("anchor_filling", None)), pace),
                seen=_as_tuples(mix.pop("seen", None)),
                merged=mix.pop("merged", 0),
                stand_ins=mix.pop("stand_ins", False),
                mix=Mix(**{**mix, "sources": [source_from_json(source) for source in mix["sources"]]}),
            )
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError, RecursionError, zlib.error) as error:
            raise HeadraceError(f"The loader's state is damaged ({error!r}). Use another checkpoint.") from error


def max_block_of(state: State) -> int:
    """That of the latest split in the run's data, such as a data module's."""
    return next((blocks[-1] for each in state.mix.sources if (blocks := each.blocks_of_splits())), SPLIT_BLOCK)


def _only_loader_in(entry: Any) -> Any:
    states = list(filter(None, entry.get("loaders", ()))) if isinstance(entry, Mapping) else []
    if len(states) > 1:
        raise HeadraceError(f'This checkpoint has several loaders. Pass checkpoint["{CHECKPOINT_KEY}"]["loaders"][i].')
    return states[0] if states else entry


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _filling_to_json(position: Position) -> list[int] | None:
    filling = position.filling
    return filling and [filling.steps, *np.frombuffer(filling.waiting, np.int64).tolist()]


def _position_from(saved: Mapping[str, Any], filling: list[int] | None) -> Position:
    position = Position(*(saved[key] for key in _POSITION_KEYS))
    return position._replace(filling=Filling(array("q", filling[1:]).tobytes(), filling[0])) if filling else position
