"""Sees that the splits of a data module number their classes alike."""

from collections.abc import Sequence
from typing import Any

from headrace.datasets.base import catalog_of
from headrace.datasets.sources import StoredSource
from headrace.errors import HeadraceError, brief
from headrace.formats.reader import Reader


def readers_with_folders(datasets: Sequence[Any]) -> list[Reader]:
    sources = (each for dataset in datasets for each in catalog_of(dataset).sources)
    return [each.reader for each in sources if isinstance(each, StoredSource) and each.reader.folder_classes()]


def number_together(labelled: Sequence[Any], others: Sequence[Any]) -> None:
    """`others` add no class: the folders of data to predict on may mean anything."""
    names = sorted({name for reader in readers_with_folders(labelled) for name in reader.folder_classes()})
    for reader in readers_with_folders([*labelled, *others]):
        if set(reader.folder_classes()) <= set(names):
            reader.number_classes(names)


def check_same_classes(datasets: Sequence[Any]) -> None:
    """A class may be missing from a split, or new in it, but may not have another number there."""
    first: dict[tuple[str, Any], tuple[int, str]] = {}
    for source in (each for dataset in datasets for each in catalog_of(dataset).sources):
        for field, names in source.class_names().items():
            for name, number in {name: number for number, name in enumerate(names or ())}.items():
                known, label = first.setdefault((field, name), (number, source.label))
                if number != known:
                    raise HeadraceError(
                        f"The class {brief(name)} is {field} {known} in {label}, but {number} in {source.label}, so "
                        "the model would be scored on wrong labels. Write the second again with `headrace optimize "
                        "--classes-from` the first, or give both a folder for every class. If you number them alike "
                        "yourself, do it in a subclass's __getitem__ or in target_transform."
                    )
