"""LitData's `data_spec`: how the leaves of a sample are nested."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from headrace.errors import HeadraceError, brief
from headrace.formats.common.faults import MAX_DEPTH
from headrace.formats.common.records import as_dicts
from headrace.formats.reader import Columns

_KINDS = {
    **dict.fromkeys(["builtins.dict", "collections.OrderedDict", "collections.defaultdict"], dict),
    **dict.fromkeys(["builtins.tuple", "collections.namedtuple"], tuple),
    **dict.fromkeys(["builtins.list", "collections.deque"], list),
}


@dataclass(frozen=True)
class Branch:
    kind: type
    children: dict[Any, "Node"]
    """By key, or by place."""


Node = Branch | int
"""A leaf is its number, depth first."""


def parse_spec(url: str, text: str) -> Node:
    version, root = json.loads(text)
    if version != 1:
        raise HeadraceError(f"{url} has a data_spec of version {brief(version)}, which headrace does not know.")
    return _parse(url, root, count(), 0)


def _parse(url: str, node: Any, numbers: Iterator[int], depth: int) -> Node:
    if node["type"] is None:
        return next(numbers)
    if depth >= MAX_DEPTH:
        raise HeadraceError(f"{url} nests its samples more than {MAX_DEPTH} deep, which is the limit. Flatten them.")
    if (kind := _KINDS.get(node["type"])) is None:
        raise HeadraceError(
            f"{url} has samples that hold a {brief(node['type'])}, which headrace does not know. "
            "Write them as dicts, lists and tuples."
        )
    children = [_parse(url, child, numbers, depth + 1) for child in node["children_spec"]]
    keys: Any = range(len(children))
    if kind is dict:
        keys = json.loads(node["context"]) if isinstance(node["context"], str) else node["context"]
        keys = keys["dict_context"] if isinstance(keys, dict) else keys
    return Branch(kind, dict(zip(keys, children, strict=True)))


def leaf_names(node: Node, name: Any = "sample", *, is_root: bool = True) -> list[Any]:
    """For each leaf, the field of the sample that it is in."""
    if isinstance(node, int):
        return [name]
    children = node.children.items()
    return [each for key, child in children for each in leaf_names(child, key if is_root else name, is_root=False)]


def selected(root: Node, columns: Columns) -> Node:
    if columns is None or isinstance(root, int):
        return root
    return Branch(dict, {name: root.children[name] for name in columns if name in root.children})


def samples_of(node: Node, leaf: Callable[[int], list[Any]], size: int) -> list[Any]:
    """`size` samples, from the values that each leaf has in them."""
    if isinstance(node, int):
        return leaf(node)
    columns = [samples_of(child, leaf, size) for child in node.children.values()]
    if node.kind is dict:
        return as_dicts(list(node.children), columns, size)
    return [node.kind(row) for row in (zip(*columns, strict=True) if columns else [()] * size)]


def stack_of(node: Node, leaf: Callable[[int], Any]) -> Any:
    if isinstance(node, int):
        return leaf(node)
    stacks = {key: stack_of(child, leaf) for key, child in node.children.items()}
    return stacks if node.kind is dict else node.kind(stacks.values())
