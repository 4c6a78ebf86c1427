"""Joining the indexes of datasets, as appending and merging do, and what must match for that."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from headrace.errors import HeadraceError, brief, log
from headrace.formats.native.index import ChunkTable, Fields, Index, join_fields
from headrace.formats.native.records import RECORDS
from headrace.formats.native.tokens import TokenColumn, TokenEncoding, describe_columns
from headrace.formats.reader import class_names_in

Content = tuple[TokenColumn, ...] | None
"""What a chunk holds: documents with these columns, or records."""


def contents_of(encodings: Iterable[str]) -> set[Content]:
    return {None if text == RECORDS else TokenEncoding.parse(text).columns for text in set(encodings)}


def _describe(contents: set[Content]) -> str:
    return " and ".join(sorted(f"tokens ({describe_columns(each)})" if each else "other samples" for each in contents))


def check_same_content(names: tuple[str, str], contents: tuple[set[Content], set[Content]], *, tokens: bool) -> None:
    """`tokens` says that one of the two was written with `TokensLoader`."""
    both_documents = all(len(each) == 1 and None not in each for each in contents)
    if all(contents) and contents[0] != contents[1] and (tokens or both_documents):
        raise HeadraceError(
            f"{names[0]} holds {_describe(contents[0])}, but {names[1]} holds {_describe(contents[1])}. "
            "To be read as blocks, all documents need the same keys and dtype. Convert the tokens to match."
        )


def check_same_metadata(names: tuple[str, str], first: Mapping[str, Any], second: Mapping[str, Any]) -> None:
    sizes = [each.get("packed_block_size") for each in (first, second)]
    if sizes[0] != sizes[1]:
        how = [f"packed into blocks of {size:,}" if size else "not packed" for size in sizes]
        raise HeadraceError(
            f"{names[0]} is {how[0]}, but {names[1]} is {how[1]}. Write both with the same TokensLoader, or keep "
            "them apart."
        )
    if first.get("vocabulary", second.get("vocabulary")) != second.get("vocabulary", first.get("vocabulary")):
        raise HeadraceError(
            f"{names[0]} and {names[1]} were made with tokenizers of different vocabularies, so their tokens mean "
            "different things. Give both the same --tokenizer, or keep them apart."
        )
    ours, theirs = class_names_in(first), class_names_in(second)
    if column := next((name for name in ours if theirs.get(name, ours[name]) != ours[name]), None):
        raise HeadraceError(
            f"{names[0]} has the classes {brief(ours[column])}, but {names[1]} has {brief(theirs[column])}, so their "
            f"{brief(column)} means different things. Number them alike: for images, with --classes-from the other."
        )


def type_conflict(names: tuple[str, str], first: Fields | None, second: Fields | None) -> str | None:
    """Names a field to which the second brings another kind of value."""

    def kinds(types: Sequence[str]) -> set[str]:
        lists = (re.sub(r".* (array|tensor)|tuple", "list", each) for each in types if each != "none")
        return {re.sub(r"^(u?int|float).*", "number", re.sub(r"\[.*", "", each)) for each in lists}

    for field, types in (second or {}).items():
        old = (first or {}).get(field, ())
        if old != types and kinds(old) and kinds(types) - kinds(old):
            return (
                f"The field {brief(field)} is {' or '.join(old)} in {names[0]}, but {' or '.join(types)} in "
                f"{names[1]}, so their samples can't be batched or exported together."
            )
    return None


def join_indexes(parts: Sequence[tuple[str, Index]]) -> Index:
    """The index of these datasets end to end. Each comes with a name for messages."""
    indexes = [index for _, index in parts]
    metadata: dict[str, Any] = dict(indexes[0].metadata)
    contents = contents_of(indexes[0].chunks.encodings)
    for name, index in parts[1:]:
        names = parts[0][0], name
        check_same_metadata(names, metadata, index.metadata)
        if conflict := type_conflict(names, indexes[0].fields, index.fields):
            log.warning(conflict)
        tokens = "tokens" in metadata or "tokens" in index.metadata
        check_same_content(names, (contents, contents_of(index.chunks.encodings)), tokens=tokens)
        contents |= contents_of(index.chunks.encodings)
        features = metadata.get("features", {}) | index.metadata.get("features", {})
        metadata |= {**index.metadata, "features": features} if features else index.metadata
    if len(parts) > 1:
        metadata.pop("made_from", None)
    for key in ("skipped", "list_columns"):
        if listed := list(dict.fromkeys(name for index in indexes for name in index.metadata.get(key, ()))):
            metadata[key] = listed
    if len({index.metadata.get("arrow_schema") for index in indexes}) > 1:
        del metadata["arrow_schema"]
    return Index(
        chunks=ChunkTable.of([index.chunks[number] for index in indexes for number in range(len(index.chunks))]),
        segments=[segment for index in indexes for segment in index.segments],
        features=sorted({feature for index in indexes for feature in index.features}),
        fields=join_fields(index.fields for index in indexes),
        metadata=metadata,
    )
