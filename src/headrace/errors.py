"""How headrace speaks to its user: one error type, one warning type, one logger."""

import inspect
import logging
import reprlib
import sys
import warnings
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from types import FrameType

log = logging.getLogger("headrace")
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


class _UnlessConfigured(logging.Handler):
    """Shows our few log lines in scripts that set up no logging, and steps aside in those that do."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().hasHandlers():
            print(f"headrace: {printable(record.getMessage())}", file=sys.stderr)


log.addHandler(_UnlessConfigured())


class HeadraceError(Exception):
    """Something that the user can fix. The message names the cause and the fix.

    Example:
        >>> Topology(rank=2, world_size=2)
        Traceback (most recent call last):
        headrace.errors.HeadraceError: rank is 2, but with world_size=2 it must be below that.
    """


class HeadraceWarning(UserWarning):
    """The work goes on, but not quite as the user may expect."""


def warn(message: str) -> None:
    """Warn, pointing at the nearest caller outside this package."""
    package = str(Path(__file__).parent)
    frame: FrameType | None = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, HeadraceWarning, stacklevel=level)


_MOST_NAMES = 40
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 200


def printable(text: str) -> str:
    """Lines of text with their control characters spelt out, so that a terminal shows them and does not obey them."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)


def brief(value: object) -> str:
    """A user's value for a message: of bounded length, with control characters escaped."""
    return _BRIEF.repr(value)


def brief_names(fields: Collection[object]) -> str:
    """A dataset's fields for a message. Enough of them are shown for the user to find the one that was meant."""
    more = f" and {len(fields) - _MOST_NAMES:,} more" if len(fields) > _MOST_NAMES else ""
    return ", ".join(map(brief, islice(fields, _MOST_NAMES))) + more or "none, as its samples are not dicts"
