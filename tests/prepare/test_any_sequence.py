"""Any sequence of calls, failures, kills and restarts, with outputs inside, above and beside the inputs.

The model is what a user would note down: the files that they made, and the samples that each folder should hold.
"""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from headrace import HeadraceError, list_files, merge_datasets, optimize
from headrace.cli import main
from headrace.formats.native.index import INDEX_NAME, JOB_NAME
from headrace.storage.stores.local import LocalStore
from tests.prepare.support import killed_at, read_all

# The inputs are in top/raw, and `link` leads to `beside`.
FOLDERS = st.sampled_from(["beside", "beside", "link", "other", "other", "top", "top/raw/inside"])
EXPORTS = st.sampled_from(["export", "export", "export", "beside", "top"])
MODES = st.sampled_from([None, "append", "append", "overwrite", "overwrite", "resume", "resume-overwrite"])
KILLS = st.none() | st.integers(1, 30)
LOOKALIKES = [
    "notes.txt",
    "0123456789abcdef-0-01234567-0.chunk",
    "0123456789abcdef.skipped.jsonl",
    "sub/index.headrace.bak",
    "part-0.parquet",
    "part-000009.parquet",
]


@dataclass
class Call:
    output: Path
    run: object
    """Returns whether it went through."""
    outcomes: object
    """From the samples before the call, all that the folder may hold after it. A call that ends well gives one."""


class AnySequence(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp()).resolve()
        self.theirs, self.held, self.last = {}, {}, None
        (self.root / "beside").mkdir()
        (self.root / "link").symlink_to("beside")
        for number in range(4):
            self.put(f"top/raw/{number}.in", str(number))

    def teardown(self):
        shutil.rmtree(self.root)

    def put(self, name, text):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.write_text(text)
            self.theirs[path] = text

    def attempt(self, call, kill):
        before, self.last = self.held.get(call.output), call
        went_through, self.was_unfinished = False, (call.output / JOB_NAME).exists()
        if kill is None:
            went_through = call.run()
        else:
            killed_at(kill, call.run, LocalStore)
        now = self.samples_in(call.output)
        assert now in (
            call.outcomes(before) if went_through else [before, *call.outcomes(before)] if kill else [before]
        )
        self.held[call.output] = now

    def samples_in(self, folder):
        if (folder / INDEX_NAME).exists():
            return read_all(folder)
        if (folder / ".headrace-export").exists():
            with suppress(HeadraceError):  # Before the first has finished. The model knows when that is.
                return read_all(f"{folder}/part-00000[0-8].parquet")
        return None

    @initialize()
    def begin_with_a_dataset(self):
        self.write("other", None, 0, False, None)

    @rule(folder=FOLDERS, mode=MODES, version=st.integers(0, 1), fails=st.booleans(), kill=KILLS)
    def write(self, folder, mode, version, fails, kill):
        (broken := self.root / "broken").write_text("3" * fails)
        if (self.root / folder / ".headrace-export").exists():
            return

        def fn(path):
            assert path.read_text() != broken.read_text()
            return {"id": int(path.read_text()), "version": version}

        def run():
            with suppress(HeadraceError):
                inputs = list_files(self.root / "top/raw", "*.in")
                optimize(fn, inputs, self.root / folder, mode=mode, num_workers=0, chunk_size=2)
                return True
            return False

        def outcomes(before):
            # Only a call that resumes may keep the samples of another version of fn.
            versions = (0, 1) if "resume" in str(mode) else (version,)
            news = [[]]
            for number in range(4):
                news = [[*new, {"id": number, "version": each}] for new in news for each in versions]
            if "overwrite" in str(mode) or before is None:
                return news
            # A job that was killed after its commit has only its tidying up left.
            tidies = [before] if self.was_unfinished and before[-4:] in news else []
            return [before + new for new in news if mode] + tidies

        self.attempt(Call((self.root / folder).resolve(), run, outcomes), kill)

    @rule(sources=st.lists(FOLDERS, min_size=1, max_size=2), folder=FOLDERS, kill=KILLS)
    def merge(self, sources, folder, kill):
        def run():
            with suppress(HeadraceError):
                merge_datasets([self.root / source for source in sources], self.root / folder)
                return True
            return False

        def outcomes(before):
            return [before or [each for source in sources for each in self.held_in(source)]]

        self.attempt(Call((self.root / folder).resolve(), run, outcomes), kill)

    @rule(source=FOLDERS | st.just("export"), folder=EXPORTS, overwrite=st.booleans(), kill=KILLS)
    def export(self, source, folder, overwrite, kill):
        def run():
            flags = ["--mode", "overwrite"] * overwrite
            return not main(["convert", str(self.root / source), str(self.root / folder), "--to", "parquet", *flags])

        def outcomes(before):
            return [self.held_in(source)] if before is None or overwrite else []

        self.attempt(Call((self.root / folder).resolve(), run, outcomes), kill)

    def held_in(self, folder):
        return self.held.get((self.root / folder).resolve()) or []

    @precondition(lambda self: self.last)
    @rule(kill=KILLS)
    def restart(self, kill):
        (self.root / "broken").write_text("")
        self.attempt(self.last, kill)

    @rule(folder=FOLDERS)
    def give_up_as_the_message_advises(self, folder):
        (self.root / folder / JOB_NAME).unlink(missing_ok=True)

    @rule(folder=FOLDERS | EXPORTS, name=st.sampled_from(LOOKALIKES))
    def add_a_file(self, folder, name):
        self.put(f"{folder}/{name}", "mine")

    @invariant()
    def no_other_file_changes(self):
        assert {path: path.read_text() for path in self.theirs} == self.theirs

    @invariant()
    def each_finished_dataset_opens(self):
        assert {folder: self.samples_in(folder) for folder in self.held} == self.held


TestAnySequence = AnySequence.TestCase
TestAnySequence.settings = settings(max_examples=30, stateful_step_count=25)
