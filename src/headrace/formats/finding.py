"""Which of the files at a location are data, and of what kind. Every route to a user's files goes through here."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from headrace.errors import HeadraceError, brief, log
from headrace.formats.common.images import PICTURE_SUFFIXES
from headrace.formats.parquet.exports import UNFINISHED_EXPORT, finished_files
from headrace.formats.parquet.footer import MAGIC
from headrace.storage.listing import files_in
from headrace.storage.store import FileInfo, Store
from headrace.system.threads import in_parallel

_PACKED = r"(\.(gz|gzip|zst|zstd|bz2|xz))?"
_SUFFIXES = {
    "parquet": r"(parquet|pq|parq)(\.(gz|gzip|zst|zstd|snappy|brotli|lz4))?",
    "webdataset": rf"tar{_PACKED}|tgz",
    "tokens": "bin|idx|npy",
    "jsonl": rf"(jsonl|ndjson|json){_PACKED}",
    "csv": rf"(csv|tsv|tab){_PACKED}",
    "text": rf"(txt|text|md){_PACKED}",
    "images": "|".join(PICTURE_SUFFIXES),
}
_KIND = re.compile(rf"\.({'|'.join(f'(?P<{kind}>{suffixes})' for kind, suffixes in _SUFFIXES.items())})$")
_NOT_DATA = re.compile(r"(^|/)((readme|license|licence)(\.\w+)?|_success|dataset_infos?\.json|[0-9a-f]{32}\.scan)$")
# Hive, Athena and Spark write Parquet under names such as 000000_0, part.10 and part-0.c000.
_MAY_BE_PARQUET = re.compile(r"((^|/)[^./]+|\.c?\d+|\.snappy)$")
_OTHER_TOOLS = {
    r"_delta_log/|metadata/[^/]*\.metadata\.json(\.gz)?$|\.hoodie/": (
        "a Delta, Iceberg or Hudi table, whose files may hold deleted and replaced rows. Export its current rows as "
        "plain Parquet. To read every file all the same, as a run that began so must to resume, open {}/**/*.parquet"
    ),
    r"zarr\.json$|\.zarray$|\.zgroup$": "a Zarr store, which headrace can't read in place. Give its rows to optimize()",
    r"dataset_dict\.json$|data-\d+-of-\d+\.arrow$": (
        "a folder from the datasets library's save_to_disk(). Give load_from_disk(...) to StreamingDataLoader, or "
        "write it with to_parquet()"
    ),
}
_HIDDEN_MARKS = (".hoodie/hoodie.properties", ".zarray", ".zgroup")
_SPLITS = "(?P<train>train(?:ing)?)|(?P<validation>val(?:id(?:ation)?)?|dev)|(?P<test>test(?:ing)?|eval(?:uation)?)"
_SPLIT = re.compile(rf"(?<![^-._ =/0-9])(?:{_SPLITS})(?![^-._ /0-9])", re.IGNORECASE)
_SPLIT_FOLDER = re.compile(rf"^(?:{_SPLITS})(?=/)", re.IGNORECASE)
# A million loose files are listed once on a node, so the first of them must tell what they are.
_FILES_TO_JUDGE_BY = 20_000

INDEXED_KINDS = ("parquet", "webdataset", "tokens")


def kind_of(name: str) -> str | None:
    found = _KIND.search(name.lower())
    return next(kind for kind in _SUFFIXES if found[kind]) if found and not _NOT_DATA.search(name.lower()) else None


@dataclass(frozen=True)
class Listing:
    store: Store
    files: Sequence[FileInfo]
    """In the order of their names."""
    pattern: str | None = None
    """What chose them, or a single file's name. None for a whole folder."""
    rest: Iterator[FileInfo] | None = None
    """The further files, if the first show that each is a sample."""

    @staticmethod
    def of(store: Store, pattern: str | None = None, *, in_place: bool = True) -> "Listing":
        """A pattern that matches no data file takes what is in the folders that it matches."""
        found = files_in(store, pattern or "**/*", with_sizes=in_place, any_case=True)
        files = list(_until_sure(found, names_a_type(pattern)) if in_place else found)
        more = [*islice(found, 1)]
        rest = chain(more, found) if more else None
        has_data = any(kind_of(file.name) for file in files) or rest or (files and names_a_type(pattern))
        if pattern and re.search(r"[*?\[]", pattern) and not has_data:
            files += files_in(store, f"{pattern.rstrip('/')}/**/*", with_sizes=in_place)
        return Listing(store, sorted(set(files), key=lambda file: file.name), pattern, rest)

    @property
    def url(self) -> str:
        return self.store.url if self.pattern is None else self.store.url_of(self.pattern)

    def by_kind(self) -> dict[str | None, list[FileInfo]]:
        """Without what writers have left behind. Files of no known kind are under None."""
        finished = set(finished_files(self.store, [file.name for file in self.files]))
        kinds = {file: kind_of(file.name) for file in self.files if file.name in finished}
        self._refuse_other_tools(set(kinds.values()))
        unknown = [file for file, kind in kinds.items() if not kind and _MAY_BE_PARQUET.search(file.name)]
        if "parquet" in kinds.values() or any(in_parallel(self._is_parquet, unknown[:1] + unknown[1:][-1:])):
            found = zip(unknown, in_parallel(self._is_parquet, unknown), strict=True)
            kinds |= {file: "parquet" for file, is_parquet in found if is_parquet}
        chosen: dict[str | None, list[FileInfo]] = {}
        for file, kind in kinds.items():
            chosen.setdefault(None if self.is_leftover(file.name, kind) else kind, []).append(file)
        return chosen

    def note_left_out(self, taken: Sequence[FileInfo]) -> None:
        others = {file.name for file in self.files if not _NOT_DATA.search(file.name.lower())}
        if others := others - {file.name for file in taken}:
            log.info(f"Leaving out {len(others):,} other files in {brief(self.url)}, such as {brief(min(others))}.")

    def refuse_splits(self, names: Iterable[str], kind: str | None = None) -> None:
        """Splits are named as on the Hub. Among pictures only top folders count, since a train may be a class."""
        split = _SPLIT_FOLDER if kind == "images" else _SPLIT
        named = [found for name in names if (found := {each.lastgroup: each for each in split.finditer(name)})]
        examples = {key: each for found in named for key, each in found.items()}
        examples = {key: each for key, each in examples.items() if not all(key in found for found in named)}
        if self.pattern is None and len(examples) > 1:
            choices = "; ".join(f"{key}: {self.store.url_of(_pattern_for(each))}" for key, each in examples.items())
            raise HeadraceError(
                f"{self.url} holds several splits, which would become one dataset. Choose one by its pattern "
                f"({choices}). To read them together, as a run that began so must to resume, open {self.url}/**"
            )

    def _is_parquet(self, file: FileInfo) -> bool:
        return self.store.read(file.name, 0, len(MAGIC)) == MAGIC if file.size or not file.version else False

    def is_leftover(self, name: str, kind: str | None) -> bool:
        """Spark and pyarrow pass over what starts with an underscore, unless it is asked for."""
        leftover = r"(^|/)_[^/=]*(/|$)" if kind == "parquet" else r"(^|/)_temporary/"
        return "/_" not in f"/{self.pattern}" and re.search(leftover, name) is not None

    def _refuse_other_tools(self, kinds: set[str | None]) -> None:
        names = [file.name for file in self.files]
        if UNFINISHED_EXPORT in names:
            raise HeadraceError(f"The export at {self.url} is unfinished. Run `headrace convert` again.")
        if self.pattern is None and kinds <= {"parquet", None}:
            names += [found.name for found in in_parallel(self.store.stat, _HIDDEN_MARKS) if found]
        for mark, what in _OTHER_TOOLS.items() if self.pattern is None else ():
            if any(map(re.compile(rf"(^|/)({mark})").search, names)):
                raise HeadraceError(f"{self.url} is {what.format(self.url)}.")


def names_a_type(pattern: str | None) -> bool:
    """As `*.wav` and `*.{jpg,png}` do."""
    return re.search(r"[*?\[{].*\.[\w{},.\[\]]+$", pattern or "") is not None


def is_data(name: str) -> bool:
    return not _NOT_DATA.search(name.lower())


def _until_sure(files: Iterator[FileInfo], is_one_type: bool) -> Iterator[FileInfo]:
    """All the files, or the first thousands if each of those is a sample."""
    kinds: Counter[str | None] = Counter()
    for count, file in enumerate(files, 1):
        yield file
        if count < _FILES_TO_JUDGE_BY:
            kinds[kind_of(file.name)] += 1
        elif count == _FILES_TO_JUDGE_BY:
            are_samples = kinds["images"] > count // 4 or (is_one_type and not kinds["jsonl"])
            if are_samples and kinds.keys().isdisjoint(INDEXED_KINDS):
                return


def _pattern_for(word: re.Match[str]) -> str:
    """For the files that have a split's name where this one has it."""
    before, after = word.string[: word.start()], word.string[word.end() :]
    lead = "" if before[-1:] in ("", "/") else "*" + re.sub(r"\d", "[0-9]", before[-1])
    tail = "" if after[:1] in ("", "/") else re.sub(r"\d", "[0-9]", after[0]) + "*"
    return f"{'**/' * ('/' in before)}{lead}{word[0]}{tail}{'/**' * ('/' in after)}"
