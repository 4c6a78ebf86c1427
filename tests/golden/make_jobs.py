"""How `v1-jobs` was made, with release 0.1: a dataset, and an append or an overwrite of it that was stopped."""

import sys
from contextlib import suppress

from headrace import optimize


def fn(number):
    if number == 12:
        raise ValueError("bad")
    return number


if __name__ == "__main__":
    from headrace.prepare.job import Job

    def stop(*_):
        raise KeyboardInterrupt

    for mode in ("append", "overwrite"):
        optimize(int, range(3), f"{sys.argv[1]}/{mode}", num_workers=0)
    Job.commit = stop
    for mode in ("append", "overwrite"):
        with suppress(KeyboardInterrupt):
            optimize(fn, iter(range(10, 15)), f"{sys.argv[1]}/{mode}", num_workers=0, mode=mode, on_error="skip")
