"""Looks at the callers. What is found may lead to an error. Only a plain `DataLoader`'s sizes decide more."""

import sys
from collections.abc import Iterator
from types import FrameType


def callers(*places: str) -> Iterator[FrameType]:
    """The frames of this thread whose "module:function" ends like one of these, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}".endswith(places):
            yield frame
        frame = frame.f_back
