"""Checks of the arguments that many public functions share."""

import operator
import re
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any, TypeVar

from headrace.errors import HeadraceError, brief

T = TypeVar("T")
MAX_KEYS = 1000

_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d{1,18})?)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE)


def whole_number(name: str, value: Any, *, least: int = 1, most: int | None = None) -> int:
    """`value` as a Python int. NumPy integers pass; they would make a checkpoint unloadable if kept."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least:
        raise HeadraceError(f"{name} must be a whole number, {least} or more, but is {brief(value)}.")
    if most is not None and number > most:
        raise HeadraceError(f"{name} must be at most {most:,}, but is {brief(value)}.")
    return number


def optional_number(name: str, value: Any, *, least: int = 1) -> int | None:
    return None if value is None else whole_number(name, value, least=least)


def byte_size(name: str, value: int | str) -> int:
    """A count of bytes from a number or a text such as "64MB" (64 * 10**6) or "1.5 GiB"."""
    if not isinstance(value, str):
        return whole_number(name, value)
    match = _SIZE.fullmatch(value)
    if match is None:
        raise HeadraceError(f'{name} must be a number of bytes or a size such as "64MB", but is {brief(value)}.')
    number, prefix, binary = match.groups()
    unit = (1024 if binary else 1000) ** ("kmgtp".index(prefix.lower()) + 1) if prefix else 1
    return whole_number(name, int(Fraction(number) * unit))


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(value == choice for choice in choices):
        raise HeadraceError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {brief(value)}.")


def true_or_false(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise HeadraceError(f"{name} must be True or False, but is {brief(value)}.")
    return value


def by_step(name: str, given: Mapping[Any, T]) -> list[tuple[int, T]]:
    """The entries of a schedule, in order. A config file may give the steps as text."""
    entries = {step_number(f"A step in {name}", key): value for key, value in given.items()}
    if len(entries) < len(given) or len(entries) > MAX_KEYS:
        raise HeadraceError(f"{name} must name each step once, and at most {MAX_KEYS:,}, but is {brief(given)}.")
    if 0 not in entries:
        raise HeadraceError(
            f"{name} has no entry for step 0, but is {brief(given)}. Add one, to say how the run begins."
        )
    return sorted(entries.items(), key=operator.itemgetter(0))


def step_number(name: str, key: Any) -> int:
    is_text = isinstance(key, str) and re.fullmatch(r"\d(_?\d){0,17}", key.strip())
    return whole_number(name, int(key) if is_text else key, least=0, most=1 << 31)
