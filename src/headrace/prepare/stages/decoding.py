"""The command line's files, as `optimize`'s inputs and function.

Many files are an input each. A few are read here and handed out in pieces, so that one large file still keeps all
workers busy and can be restarted in the middle. The samples are the same either way.
"""

import marshal
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, brief
from headrace.formats.common.faults import BadFileError
from headrace.formats.common.files import File
from headrace.formats.common.images import require_pillow
from headrace.formats.common.values import storable
from headrace.formats.csv import CsvOptions, table_rows
from headrace.formats.jsonl import parse_json
from headrace.formats.loose import class_names, picture
from headrace.formats.parquet.rows import PackedBatch, RowPlan, plan_rows
from headrace.formats.text import lines_of
from headrace.order.permutation import permute
from headrace.prepare.inputs.files import RemoteFile
from headrace.prepare.inputs.finding import Found
from headrace.prepare.stages.samples import LeftOut
from headrace.prepare.stages.tokenizing import Tokenizer
from headrace.storage.cache.cache import open_cache
from headrace.storage.store import DamagedFileError, FileInfo, MissingFileError
from headrace.storage.stores.local import LocalStore, explained

_MANY_FILES = 64
_PIECE_ROWS = 1024
_PIECE_LENGTH = 250_000

NumberedItem = tuple[int | None, Any]
"""A line's number, or None for the whole file. Then a sample, a line of JSON, or what is wrong, in a list."""


@dataclass(frozen=True, repr=False)
class _Rows:
    url: str
    rows: bytes | PackedBatch
    """As bytes, rows are many times as quick to fingerprint and to send."""

    @staticmethod
    def of(url: str, rows: list[NumberedItem]) -> "_Rows":
        return _Rows(url, marshal.dumps(rows, 2))  # Later versions depend on which objects are shared.

    def numbered(self) -> Iterable[NumberedItem]:
        if isinstance(self.rows, PackedBatch):
            return enumerate(map(storable, self.rows.samples()), self.rows.first + 1)
        return list(marshal.loads(self.rows))

    def __repr__(self) -> str:
        return self.place(self.rows.first + 1 if isinstance(self.rows, PackedBatch) else marshal.loads(self.rows)[0][0])

    def place(self, number: int | None) -> str:
        unit = "row" if isinstance(self.rows, PackedBatch) else "line"
        return brief(self.url) if number is None else f"{brief(self.url)}, {unit} {number}"


@dataclass(frozen=True, kw_only=True)
class RowReader:
    encoding: str | None
    csv: CsvOptions
    by_line: bool
    """Whether a text file gives a sample for each line, and not one in all."""
    tokenizer: Tokenizer | None

    def inputs(self, files: Sequence[Found]) -> tuple[Iterable[Any], dict[str, Any]]:
        """With what the dataset's metadata must say of them."""
        tables = [_opened(each.file, each.name) for each in files if each.format == "parquet"]
        plans, notes = plan_rows(tables, self.tokenizer.field if self.tokenizer else None) if tables else ([], {})
        kinds = iter(plans)
        items = [
            (each.file, str(each.file), next(kinds) if each.format == "parquet" else each.format) for each in files
        ]
        pieces = (piece for item in items for piece in self._pieces(*item))
        return items if len(items) >= _MANY_FILES else pieces, notes

    def __call__(self, item: _Rows | tuple[Path, str, str | RowPlan]) -> Iterator[Any]:
        for piece in [item] if isinstance(item, _Rows) else self._pieces(*item):
            for number, row in piece.numbered():
                try:
                    if isinstance(row, (BadFileError, list)):
                        raise BadFileError(*row) if isinstance(row, list) else row
                    sample = parse_json(row) if isinstance(row, str) else row
                    yield self.tokenizer(sample) if self.tokenizer else sample
                except BadFileError as error:
                    yield LeftOut(piece.place(number), str(error))

    def _pieces(self, file: Path | RemoteFile, url: str, kind: str | RowPlan) -> Iterator[_Rows]:
        rows: list[NumberedItem] = []
        length = 0
        try:
            if isinstance(kind, RowPlan):
                yield from (_Rows(url, batch) for batch in kind.batches(_opened(file)))
                return
            for number, row in self._rows(_opened(file), url, kind):
                rows.append((number, [str(row)] if isinstance(row, BadFileError) else row))
                length += len(row) if isinstance(row, str) else _length(row)
                if len(rows) == _PIECE_ROWS or length >= _PIECE_LENGTH:
                    yield _Rows.of(url, rows)
                    rows, length = [], 0
        except (BadFileError, DamagedFileError) as error:
            rows.append((None, [str(error).replace(url, "it")]))
        if rows:
            yield _Rows.of(url, rows)

    def _rows(self, file: File, url: str, kind: str) -> Iterator[NumberedItem]:
        whole = kind == "text" and not self.by_line
        lines = lines_of(file, self.encoding, keep_ends=kind == "csv", whole=whole)
        if kind == "csv":
            return table_rows(lines, self.csv, tabs=".tsv" in url.lower()[-10:])
        filled = ((number, line) for number, line in enumerate(lines, 1) if not line.isspace())
        if kind == "text":
            return ((None, {"text": text}) if whole else (n, {"text": text.removesuffix("\n")}) for n, text in filled)
        return filled


def labelled_images(files: Sequence[Found], classes: list[str] | None, seed: int) -> tuple[list[Any], list[str]]:
    """Inputs in a random order, and the names of the classes by number. `classes` are another dataset's."""
    require_pillow()
    names = class_names([each.name for each in files])
    labels = {name: label for label, name in enumerate(classes or sorted(set(names)))}
    if unknown := sorted(set(names) - labels.keys()):
        raise HeadraceError(f"The dataset in --classes-from has no class {brief(unknown[0])}, only {brief(classes)}.")
    order = permute(np.arange(len(files)), len(files), seed % 2**64).tolist()
    return [(files[n].file, brief(str(files[n].file)), labels[names[n]]) for n in order], list(labels)


def image_sample(item: tuple[Path, str, int], *, keep_mode: bool) -> Iterator[Any]:
    path, shown, label = item
    try:
        with explained("read", path):
            file = path.read_bytes()
        yield {"image": picture(file, keep_mode=keep_mode), "label": label}
    except (BadFileError, MissingFileError) as error:
        yield LeftOut(shown, str(error))


def _opened(file: Path | RemoteFile, name: str | None = None) -> File:
    """`name` is the end of its path that the `File` is to have as its name."""
    if isinstance(file, RemoteFile):
        return File(file.store, open_cache(), FileInfo(file.name_in_store, file.size, file.version))
    name = name or file.name
    return File.named(LocalStore(file.parents[name.count("/")]), open_cache(), name)


def _length(row: Any) -> int:
    return sum(len(cell) for cell in row.values() if isinstance(cell, str)) if isinstance(row, dict) else 1
