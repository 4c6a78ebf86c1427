"""The package's one progress bar."""

import sys

from tqdm import tqdm

_SECONDS_BETWEEN_LOG_LINES = 30


class ProgressBar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # Its thread could hold a lock just as a worker is forked.


def progress_bar(what: str | None, total: int | None, unit: str, *, done: int = 0) -> ProgressBar:
    """A terminal gets a moving bar after a second, and a log file a line now and then. Without `what`, nothing shows.

    Use it in a `with` block, and call `update(count)`. The unit "B" is shown as kB, MB and so on.
    """
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    return ProgressBar(
        desc=what,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=unit == "B",
        disable=what is None or sys.stderr is None,
        delay=1 if on_terminal else _SECONDS_BETWEEN_LOG_LINES,
        mininterval=0.1 if on_terminal else _SECONDS_BETWEEN_LOG_LINES,
        miniters=0,
        smoothing=0,
    )
