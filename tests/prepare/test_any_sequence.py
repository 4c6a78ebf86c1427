"""Seeded sequences of calls, failures, kills and restarts, with outputs inside, above and beside the inputs.

The model is what a user would note down: the files that they made, and the samples that each folder should hold.
"""

import itertools
import os
import random
from collections import Counter
from contextlib import suppress

from headrace import HeadraceError, list_files, merge_datasets, optimize
from headrace.cli import main
from headrace.formats.native.index import INDEX_NAME, JOB_NAME
from headrace.formats.parquet.exports import EXPORT_RECORD
from headrace.storage.stores.local import LocalStore
from tests.prepare.support import killed_at, read_all

# The inputs are in top/raw, and `link` leads to `beside`.
FOLDERS = ["beside", "beside", "link", "top", "top/raw/inside"]
MODES = [None, "append", "append", "append", "overwrite", "overwrite", "overwrite", "resume", "resume-overwrite"]
LOOKALIKES = [
    "notes.txt",
    "0123456789abcdef-0-01234567-0.chunk",
    "0123456789abcdef.skipped.jsonl",
    "sub/index.headrace.bak",
    "part-0.parquet",
    "part-000099.parquet",
]


class User:
    def __init__(self, root, seed, seen):
        self.root, self.random, self.seen = root.resolve(), random.Random(seed), seen
        self.theirs, self.held, self.last = {}, {}, None
        (root / "beside").mkdir(parents=True)
        (root / "link").symlink_to("beside")
        for number in range(4):
            self.put(f"top/raw/{number}.in", str(number))

    def act(self):
        actions = {self.write: 9, self.restart: 5, self.export: 4, self.merge: 2, self.give_up: 2, self.add_a_file: 1}
        self.random.choices(list(actions), list(actions.values()))[0]()
        assert {path: path.read_text() for path in self.theirs} == self.theirs
        assert {folder: self.samples_in(folder) for folder in self.held} == self.held

    def attempt(self, what, folder, call, outcomes):
        """`outcomes` says what the folder may hold after a call that went through, given what it held before."""

        def run():
            with suppress(HeadraceError):
                return not call()

        self.last, output = (what, folder, call, outcomes), (self.root / folder).resolve()
        before, self.was_unfinished = self.held.get(output), (output / JOB_NAME).exists()
        if self.random.random() < 0.35:
            ending = "killed" if killed_at(self.random.randrange(1, 40), run, LocalStore) else "unwatched"
            allowed = [before, *outcomes(before)]
        else:
            ending = "ended" if run() else "stopped"
            allowed = outcomes(before) if ending == "ended" else [before]
        self.held[output] = self.samples_in(output)
        assert self.held[output] in allowed
        self.seen[what, ending, "again" if before else "first"] += 1

    def samples_in(self, folder):
        if (folder / INDEX_NAME).exists():
            return read_all(folder)
        if (folder / EXPORT_RECORD).exists():
            with suppress(HeadraceError):  # Before the first has finished. The model knows when that is.
                return read_all(f"{folder}/part-0000[0-8]?.parquet")
        return None

    def write(self):
        folder, mode, version = map(self.random.choice, (FOLDERS, MODES, (0, 1)))
        (broken := self.root / "broken").write_text(self.random.choice(["", "", "3"]))

        def fn(path):
            assert path.read_text() != broken.read_text()
            return {"id": int(path.read_text()), "version": version}

        def call():
            inputs = list_files(self.root / "top/raw", "*.in")
            optimize(fn, inputs, self.root / folder, mode=mode, num_workers=0, chunk_size=2)

        def outcomes(before):
            # Only a call that resumes may keep the samples of another version of fn.
            versions = itertools.product((0, 1) if "resume" in str(mode) else [version], repeat=4)
            news = [[{"id": number, "version": each} for number, each in enumerate(row)] for row in versions]
            # A job that was killed after its commit has only its tidying up left.
            tidied = [before] if self.was_unfinished and before and before[-4:] in news else []
            if "overwrite" in str(mode) or before is None:
                return news + tidied
            return [before + new for new in news if mode] + tidied

        if not (self.root / folder / EXPORT_RECORD).exists():  # A folder with both would read as the dataset.
            self.attempt(mode or "write", folder, call, outcomes)

    def merge(self):
        sources = [self.a_dataset(), self.a_dataset()]
        folder = self.random.choice([*FOLDERS, *(f"merged{number}" for number in range(9))])
        self.attempt(
            "merge",
            folder,
            lambda: merge_datasets(sources, self.root / folder),
            lambda before: [before or [each for source in sources for each in self.held.get(source) or ()]],
        )

    def export(self):
        source, folder = self.a_dataset(), self.random.choice(["export", "export", "export", "beside", "top"])
        flags = self.random.choice([[], ["--mode", "overwrite"], ["--mode", "overwrite"]])
        self.attempt(
            "export",
            folder,
            lambda: main(["convert", str(source), str(self.root / folder), "--to", "parquet", *flags]),
            lambda before: [self.held.get(source)] if before is None or flags else [],
        )

    def restart(self):
        (self.root / "broken").write_text("")
        if self.last:
            self.attempt(*self.last)

    def give_up(self):
        """As the messages advise."""
        (self.root / self.random.choice(FOLDERS) / JOB_NAME).unlink(missing_ok=True)

    def add_a_file(self):
        folder = self.random.choice([*FOLDERS, "export"])
        for name in self.random.sample(LOOKALIKES, 3):
            self.put(f"{folder}/{name}", "mine")

    def a_dataset(self):
        return self.random.choice([folder for folder, samples in self.held.items() if samples] or [self.root / "none"])

    def put(self, name, text):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.write_text(text)
            self.theirs[path] = text


def test_no_other_file_changes_and_each_finished_dataset_opens(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # Only a power cut needs it, and it would take most of the time.
    seen = Counter()
    for seed in range(10):
        user = User(tmp_path / str(seed), seed, seen)
        for _ in range(45):
            user.act()
    # So that the sequences can't decay into nothing but refusals.
    for what, ending in itertools.product(("append", "overwrite", "export"), ("ended", "stopped", "killed")):
        assert seen[what, ending, "again"], seen
    assert seen["merge", "ended", "first"]
    assert seen["merge", "killed", "first"]
