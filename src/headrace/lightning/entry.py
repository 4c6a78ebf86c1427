"""headrace's entry in a Trainer's checkpoint. See docs/specification.md."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from headrace.arguments import whole_number
from headrace.compat.lightning import Progress
from headrace.errors import HeadraceError, brief

_VERSION = 2

# What Lightning does after an optimizer step, in order. The last two follow only an epoch's last step.
SCHEDULERS, VALIDATION, STEP_PLATEAU, EPOCH_END, EPOCH_PLATEAU = DUE_WORK = (
    "schedulers",
    "validation",
    "step plateau",
    "epoch end",
    "epoch plateau",
)


@dataclass(frozen=True, kw_only=True)
class Entry:
    progress: Progress
    loaders: list[Any] = field(default_factory=list)
    """The state of each training loader."""
    version: int = _VERSION
    accumulate: int = 1
    """The batches in a planned step."""
    batch_samples: int = 0
    """The samples in one batch of all ranks."""
    epoch_batches: int = 0
    """The length of this epoch, if steps differ in size."""
    changed_accumulation: int = 0
    """The Trainer's count, if a callback has changed it."""
    due: list[str] = field(default_factory=list)
    """The work after the last step that was still to be done."""
    waiting_schedulers: list[int] = field(default_factory=list)
    """Those that have not been stepped since that step."""
    metrics: dict[str, float] = field(default_factory=dict)
    random: list[bytes] = field(default_factory=list)
    """The state of each rank's generators."""

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "progress"} | asdict(self.progress)

    @staticmethod
    def from_dict(saved: Any) -> "Entry":
        if not isinstance(saved, Mapping):
            raise HeadraceError(f"The checkpoint's headrace entry is damaged: {brief(saved)}. Use another checkpoint.")
        if whole_number("The checkpoint's version", saved.get("version")) > _VERSION:
            raise HeadraceError("This checkpoint is from a later release of headrace. Upgrade headrace.")
        counters = {key: _count(key, saved.get(key)) for key in asdict(Progress())}
        values = {each.name: saved[each.name] for each in fields(Entry)[1:] if each.name in saved}
        entry = Entry(progress=Progress(**counters), **values)
        whole_number("The checkpoint's accumulate", entry.accumulate)
        for key in ("batch_samples", "epoch_batches", "changed_accumulation"):
            _count(key, getattr(entry, key))
        for key, kind in (("loaders", Mapping), ("due", str), ("waiting_schedulers", int), ("random", bytes)):
            _require(key, _are_all(getattr(entry, key), kind))
        _require("metrics", isinstance(entry.metrics, dict) and _are_all(list(entry.metrics.values()), float))
        _require("due", entry.progress.epoch > 0 or {EPOCH_END, EPOCH_PLATEAU}.isdisjoint(entry.due))
        return entry


def _count(key: str, value: Any) -> int:
    return whole_number(f"The checkpoint's {key}", value, least=0)


def _are_all(values: Any, kind: type) -> bool:
    return isinstance(values, list) and all(isinstance(each, kind) for each in values)


def _require(key: str, is_valid: bool) -> None:
    if not is_valid:
        raise HeadraceError(f"The checkpoint's headrace entry is damaged in {key!r}. Use another checkpoint.")
