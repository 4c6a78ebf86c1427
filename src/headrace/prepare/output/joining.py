"""Joining the indexes of datasets, as appending and merging do, and what must match for that."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from headrace.errors import HeadraceError, brief
from headrace.formats.native.index import ChunkTable, Index, join_fields
from headrace.formats.native.records import RECORDS
from headrace.formats.native.tokens import TokenColumn, TokenEncoding, describe_columns

Kind = tuple[TokenColumn, ...] | None
"""What a chunk holds: documents with these columns, or records."""


def kinds_of(encodings: Iterable[str]) -> set[Kind]:
    return {None if text == RECORDS else TokenEncoding.parse(text).columns for text in set(encodings)}


def describe_kinds(kinds: set[Kind]) -> str:
    return " and ".join(sorted(f"tokens ({describe_columns(kind)})" if kind else "other samples" for kind in kinds))


def check_same_kind(names: tuple[str, str], kinds: tuple[set[Kind], set[Kind]], *, tokens: bool) -> None:
    """`tokens` says that one of the two was written with `TokensLoader`."""
    both_documents = all(len(each) == 1 and None not in each for each in kinds)
    if all(kinds) and kinds[0] != kinds[1] and (tokens or both_documents):
        raise HeadraceError(
            f"{names[0]} holds {describe_kinds(kinds[0])}, but {names[1]} holds {describe_kinds(kinds[1])}. "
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
    if "classes" in first and "classes" in second and first["classes"] != second["classes"]:
        raise HeadraceError(
            f"{names[0]} has the classes {brief(first['classes'])}, but {names[1]} has {brief(second['classes'])}, "
            "so their labels mean different things. Write one of them again with --classes-from the other."
        )


def join_indexes(parts: Sequence[tuple[str, Index]]) -> Index:
    """The index of these datasets end to end. Each comes with a name for messages."""
    indexes = [index for _, index in parts]
    metadata: dict[str, Any] = dict(indexes[0].metadata)
    kinds = kinds_of(indexes[0].chunks.encodings)
    for name, index in parts[1:]:
        names = parts[0][0], name
        check_same_metadata(names, metadata, index.metadata)
        tokens = "tokens" in metadata or "tokens" in index.metadata
        check_same_kind(names, (kinds, kinds_of(index.chunks.encodings)), tokens=tokens)
        kinds |= kinds_of(index.chunks.encodings)
        metadata |= index.metadata
    if skipped := [name for index in indexes for name in index.metadata.get("skipped", ())]:
        metadata["skipped"] = skipped
    return Index(
        chunks=ChunkTable.of([index.chunks[number] for index in indexes for number in range(len(index.chunks))]),
        segments=[segment for index in indexes for segment in index.segments],
        features=sorted({feature for index in indexes for feature in index.features}),
        fields=join_fields(index.fields for index in indexes),
        metadata=metadata,
    )
