"""Show samples by index, or the batch that a run saw at some step.

Samples are shown as they are stored, before any transform. With --checkpoint, give only the locations of the run's
datasets, in any order: the seed, block size, splits and weights are the checkpoint's. For a run on another view, give
FILE.py:FUNCTION, a function that returns the dataset or the loader.
"""

import argparse
import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.cli.commands.reading import (
    DATASET_HELP,
    add_reading_arguments,
    add_sample_arguments,
    at_least,
    read_options,
)
from headrace.cli.display.terminal import counted, plain, print_json
from headrace.errors import HeadraceError, brief

if TYPE_CHECKING:
    from headrace.cli.display.previews import Detokenize, Preview, Shown
    from headrace.datasets.sources import StoredSource
    from headrace.formats.reader import Reader

_INDICES = re.compile(r"(-?\d{1,18})|(\d{0,18}):(\d{0,18})")
_FUNCTION = re.compile(r"(.+\.py):(\w+)")
_FIRST_FEW = "0:5"
_MOST_SAMPLES, _MOST_SAVED_SAMPLES = 100_000, 10_000_000
_MOST_DOCUMENTS_LISTED = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", metavar="DATASET", help=DATASET_HELP)
    add("more", nargs="*", metavar="INDEX", help="such as 7, -1 or 10:20 (default: 0:5); with --step, more datasets")
    add("--html", metavar="FILE", help="write one self-contained page, with the images")
    add("--tokenizer", metavar="NAME_OR_FILE", help="decode tokens: a tokenizer.json, or a Hugging Face model")
    add("--full", action="store_true", help="do not shorten long values")
    add_sample_arguments(add)
    add = parser.add_argument_group("a step of a run").add_argument
    add("--step", type=_steps, metavar="N", help="or a range, as in 10:20; counted as trainer.global_step is")
    add("--checkpoint", metavar="FILE", help="of any trainer, or a loader's saved state; a path or URL")
    add("--loader", type=at_least(0), metavar="N", help="which loader, if the checkpoint has several")
    add("--arguments", type=_json_object, default={}, metavar="JSON", help="for a FILE.py:FUNCTION, by name")
    add("--save-indices", metavar="FILE", help="add the samples and documents to this JSON file, for exclude()")
    add_reading_arguments(parser)


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError('must be a JSON object, such as {"excluded": "bad.json"}')


def _steps(text: str) -> range:
    first, is_range, stop = text.partition(":")
    start = at_least(0)(first)
    return range(start, at_least(start + 1)(stop) if is_range else start + 1)


def run(arguments: argparse.Namespace) -> None:
    from headrace.cli.display.page import page
    from headrace.cli.display.previews import previews

    _check_flags(arguments)
    decode = _decoder(arguments.tokenizer)
    title, samples = _by_index(arguments) if arguments.step is None else _by_step(arguments)
    if arguments.save_indices and not (arguments.json or arguments.html):
        return
    if arguments.json:
        print_json(
            {"step": arguments.step and arguments.step.start, "samples": [_as_json(each, decode) for each in samples]}
        )
        return
    several = len({each.source for each in samples}) > 1
    in_steps = len(arguments.step or ()) > 1
    cards = [
        (_heading(each, several, in_steps), previews(each.sample, decode, full=arguments.full)) for each in samples
    ]
    if arguments.html:
        Path(arguments.html).expanduser().write_text(page(title, cards), encoding="utf-8")
        print(f"Wrote {counted(len(cards), 'sample')} to {plain(arguments.html)}.")
        return
    print(plain(title))
    for heading, fields in cards:
        _print_sample(heading, fields)


def _heading(shown: "Shown", several: bool, in_steps: bool) -> str:
    heading = f"sample {shown.index}{f' of {shown.source}' if several else ''}"
    if documents := shown.documents:
        listed = ", ".join(map(str, documents[:_MOST_DOCUMENTS_LISTED]))
        heading += f", from document{'s' * (len(documents) > 1)} {listed}"
        heading += f" and {len(documents) - _MOST_DOCUMENTS_LISTED:,} more" * (len(documents) > _MOST_DOCUMENTS_LISTED)
    return f"step {shown.step}, {heading}" if in_steps else heading


def _check_flags(arguments: argparse.Namespace) -> None:
    if (arguments.step is None) != (arguments.checkpoint is None):
        raise HeadraceError("--step and --checkpoint go together. Give both, or neither to show samples by index.")
    if arguments.step is None and (arguments.loader is not None or arguments.save_indices):
        flag = "--save-indices" if arguments.save_indices else "--loader"
        raise HeadraceError(f"{flag} only applies to --checkpoint. Leave it out.")
    if arguments.step is not None and arguments.block_size:
        raise HeadraceError("The checkpoint has the block size. Leave out --block-size.")
    if arguments.json and arguments.html:
        raise HeadraceError("Choose one of --json and --html.")


def _decoder(name: str | None) -> "Detokenize | None":
    if name is None:
        return None
    from headrace.prepare.stages.tokenizing import Tokenizer

    return Tokenizer.load(name, "", None).decode


def _by_index(arguments: argparse.Namespace) -> tuple[str, list["Shown"]]:
    from headrace.cli.display.previews import Shown
    from headrace.formats.opening import open_reader

    if _FUNCTION.fullmatch(arguments.dataset):
        raise HeadraceError("A function names a run's data, so it needs --step and --checkpoint. Or give a location.")
    reader = open_reader(arguments.dataset, read_options(arguments))
    columns = _columns(arguments.columns, [reader])
    if block_size := arguments.block_size or reader.packed_block_size:
        reader = reader.as_blocks(block_size, columns)
    ranges = [_indices(text, reader) for text in arguments.more or [_FIRST_FEW]]
    if (count := sum(map(len, ranges))) > _MOST_SAMPLES:
        raise HeadraceError(f"That is {count:,} samples, and the limit is {_MOST_SAMPLES:,}. Ask for fewer.")
    ids = [index for each in ranges for index in each]
    pairs = zip(ids, _read(reader, ids, columns), strict=True)
    samples = [Shown(reader.url, index, sample, _documents(reader, [index])) for index, sample in pairs]
    return f"{count:,} of the {counted(len(reader), 'block' if block_size else 'sample')} of {reader.url}", samples


def _by_step(arguments: argparse.Namespace) -> tuple[str, list["Shown"]]:
    from headrace.cli.commands.checkpoints import draws_of_steps, source_of, sources_from
    from headrace.cli.commands.finding_states import saved_state
    from headrace.cli.display.previews import Shown
    from headrace.formats.opening import open_reader

    options, steps, given = read_options(arguments), arguments.step, []
    buckets = None
    for location in (arguments.dataset, *arguments.more):
        match = _FUNCTION.fullmatch(location)
        if location.endswith(".py"):
            raise HeadraceError(f"Name the function that returns the dataset too, as in {location}:FUNCTION.")
        if match:
            sources, buckets = sources_from(match[1], match[2], arguments.arguments)
            given += sources
        else:
            given.append(source_of(open_reader(location, options)))
    columns = _columns(arguments.columns, [source.reader for source in given])
    state, cut = saved_state(arguments.checkpoint, arguments.loader, options.storage_options)
    only_saves = arguments.save_indices and not (arguments.json or arguments.html)
    limit = _MOST_SAVED_SAMPLES if only_saves else _MOST_SAMPLES
    if len(steps) > 1 and (count := len(steps) * state.anchor.pace.global_batch) > limit:
        raise HeadraceError(f"That is {count:,} samples, and the limit is {limit:,}. Ask for fewer steps.")
    draws = draws_of_steps(state, given, steps, buckets, cut)
    by_source: dict[StoredSource, list[int]] = {}
    for _, source, index in draws:
        by_source.setdefault(source, []).append(index)
    if arguments.save_indices:
        _save_indices(Path(arguments.save_indices).expanduser(), by_source, is_mixture=len(state.mix.sources) > 1)
    if only_saves:
        return "", []
    samples = {
        source: dict(zip(ids, _read(source.reader, ids, columns or source.columns), strict=True))
        for source, ids in by_source.items()
    }
    shown = [
        Shown(source.name or source.reader.url, index, samples[source][index], _documents(source.reader, [index]), step)
        for step, source, index in draws
    ]
    forms = "; ".join(f"{source.label} {source.form}".strip() for source in samples)
    which = f"Step {steps[0]}" if len(steps) == 1 else f"Steps {steps[0]} to {steps[-1]}"
    return f"{which}: {counted(len(shown), 'sample')} from {forms}", shown


def _documents(reader: "Reader", ids: list[int]) -> list[int] | None:
    import numpy as np

    return None if reader.document_count is None else list(reader.documents_in(np.unique(ids)).tolist())


def _save_indices(path: Path, by_source: dict["StoredSource", list[int]], *, is_mixture: bool) -> None:
    """The arguments of `exclude`, or in a mixture, those for each source. What the file has already stays."""
    import numpy as np

    try:
        saved = json.loads(path.read_bytes()) if path.exists() else {}
        if saved and (set(saved) <= {"indices", "documents"}) == is_mixture:
            raise ValueError("it is for a mixture" if not is_mixture else "it is not for a mixture")
        for source, ids in by_source.items():
            lists = saved.setdefault(source.name or source.reader.url, {}) if is_mixture else saved
            for name, found in (("indices", ids), ("documents", _documents(source.reader, ids) or [])):
                lists[name] = sorted({*lists.get(name, ()), *found})
            counts = f"{counted(len(lists['indices']), 'sample')} and {counted(len(lists['documents']), 'document')}"
            documents = np.array(lists["documents"], np.int64)
            if len(documents) and documents[-1] >= (source.reader.document_count or 0):
                raise ValueError("it lists documents that this data lacks")
            touched = source.reader.samples_with(documents).tolist() if len(documents) else []
            cost = f"That excludes {len({*lists['indices'], *touched}):,} of its {source.stored_count:,} samples."
            print(plain(f"{path} now lists {counts} of {source.label}. {cost}"), file=sys.stderr)
    except (ValueError, TypeError, AttributeError) as error:
        raise HeadraceError(f"{path} is not a list of this run's samples: {error}. Name another file.") from error
    part = path.with_name(f".{path.name}.part")
    part.write_text(json.dumps(saved) + "\n", encoding="utf-8")
    part.replace(path)


def _columns(names: list[str] | None, readers: list["Reader"]) -> tuple[str, ...] | None:
    for name in names or ():
        if all(reader.fields is not None and name not in reader.fields for reader in readers):
            raise HeadraceError(f"{readers[0].url} has no column {brief(name)}. `headrace info` lists its fields.")
    return tuple(dict.fromkeys(names)) if names else None


def _indices(text: str, reader: "Reader") -> range:
    if not (match := _INDICES.fullmatch(text)):
        raise HeadraceError("An index looks like 7, -1 or 10:20. Several datasets need --step and --checkpoint.")
    everything = range(len(reader))
    if match[1] is None:
        chosen = everything[int(match[2] or 0) : int(match[3]) if match[3] else None]
    else:
        chosen = everything[int(text) :][:1] if int(text) >= -len(reader) else range(0)
    if not chosen:
        raise HeadraceError(f"There is no sample {text}: {reader.url} has {len(reader):,}.")
    return chosen


def _read(reader: "Reader", ids: list[int], columns: tuple[str, ...] | None) -> list[Any]:
    import numpy as np

    try:
        return reader.read(np.array(ids), columns)
    except HeadraceError:
        raise
    except Exception as error:
        if len(ids) > 1:
            return [sample for index in ids for sample in _read(reader, [index], columns)]
        # The other samples of a batch are still worth seeing.
        return [{"error": HeadraceError(f"This sample can't be decoded: {brief(error)}")}]


def _as_json(shown: "Shown", decode: "Detokenize | None") -> dict[str, Any]:
    from headrace.cli.display.previews import as_json, decoded, leaves

    entry = {"source": shown.source, "index": shown.index, "sample": as_json(shown.sample)}
    entry |= {name: each for name, each in (("documents", shown.documents), ("step", shown.step)) if each is not None}
    if decode:
        texts = {name: decoded(name, value, decode) for name, value in leaves(shown.sample)}
        entry["decoded"] = {name: text for name, text in texts.items() if text is not None}
    return entry


def _print_sample(heading: str, fields: list["Preview"]) -> None:
    print(f"\n{plain(heading)}")
    for field in fields:
        label = "  " + plain(f"{field.name} ({field.kind})".lstrip())
        lines = [plain(line) for line in field.text.expandtabs(4).split("\n")]
        if len(lines) == 1:
            print(f"{label}: {lines[0]}" if lines[0] else label)
        else:
            # Behind a bar, no line of a sample can pass for one of ours.
            print(f"{label}:", *(f"    | {line}" for line in lines), sep="\n")
