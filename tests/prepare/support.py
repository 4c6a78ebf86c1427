"""What the tests of preparing share."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import numpy as np
import psutil

from headrace import optimize
from headrace.formats.native.index import INDEX_NAME
from headrace.formats.opening import open_reader
from headrace.formats.reader import ReadOptions
from headrace.storage.locations import open_store

FORK = multiprocessing.get_context("fork")


def write(inputs, folder, fn=int, **options):
    optimize(fn, inputs, folder, **{"num_workers": 0} | options)
    return folder


def reader_of(location, options=None):
    return open_reader(location, ReadOptions(storage_options=options))


def read_all(location, options=None):
    reader = reader_of(location, options)
    return reader.read(np.arange(len(reader)))


def strays(location, options=None):
    """The files that the dataset does not need."""
    chunks = reader_of(location, options).index.chunks
    needed = {INDEX_NAME, *(chunks[number].name for number in range(len(chunks)))}
    return sorted({file.name for file in open_store(location, options).list()} - needed)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def skipped_in(folder):
    return [json.loads(line) for path in folder.glob("*.skipped.jsonl") for line in path.read_text().splitlines()]


class Notes:
    """Values that any process can add to."""

    def __init__(self, folder):
        self.folder = str(folder)

    def add(self, value):
        with open(f"{self.folder}/notes", "a") as file:
            file.write(json.dumps(value) + "\n")

    def read(self):
        with suppress(FileNotFoundError), open(f"{self.folder}/notes") as file:
            return [json.loads(line) for line in file if line.endswith("\n")]
        return []

    def take(self):
        values = self.read()
        with suppress(FileNotFoundError):
            os.unlink(f"{self.folder}/notes")
        return values

    def first_time(self, name):
        try:
            os.mkdir(f"{self.folder}/{name}")
        except FileExistsError:
            return False
        return True


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def start_script(folder, source, *arguments, **variables):
    script = folder / "script.py"
    if not script.exists():
        script.write_text(textwrap.dedent(source))
    command = [sys.executable, script, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | variables, cwd=folder, start_new_session=True, **pipes)


def killed_at(moment, job, store_type):
    """Run `job` in a process, and SIGKILL that around its nth change to a store. Returns whether it came to that.

    With `moment` as a pair, the kill follows the first change of that kind to a file whose name has that ending.
    """
    changes = FORK.Value("i", 0)

    def run():
        main = os.getpid()

        def tick(change=None):
            with changes.get_lock():
                changes.value += 1
                named = (
                    change and isinstance(moment, tuple) and change[0] == moment[0] and change[1].endswith(moment[1])
                )
                if changes.value == moment or named:
                    os.kill(main, signal.SIGKILL)
                    os._exit(1)

        def watched(method):
            def change(store, name, *arguments):
                tick()
                result = method(store, name, *arguments)
                tick((method.__name__, name))
                return result

            return change

        for name in ("write", "swap", "delete"):
            setattr(store_type, name, watched(getattr(store_type, name)))
        # A local write is two steps, and a kill between them leaves a staged file.
        replace = os.replace
        os.replace = lambda *paths: tick() or replace(*paths)
        job()

    process = FORK.Process(target=run)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0
