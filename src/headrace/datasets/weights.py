"""The weights of a mixture, as the user gives them: in a list or by name, and perhaps for each of several steps."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from headrace.arguments import by_step
from headrace.errors import HeadraceError, brief

Weights = Sequence[float] | Mapping[str, float] | Mapping[int, Sequence[float] | Mapping[str, float]]


class WeightPlan(NamedTuple):
    keys: tuple[tuple[int, tuple[float, ...]], ...]
    """Ascending steps, from 0, each with its weights."""
    curve: str = ""
    """How the weights go from one key to the next. Empty for a jump."""


def is_by_step(weights: Any) -> bool:
    return isinstance(weights, Mapping) and any(not isinstance(each, Real | None) for each in weights.values())


def weight_plan(weights: Any, names: Sequence[str | None], curve: str | None) -> WeightPlan:
    if not is_by_step(weights):
        if curve:
            raise HeadraceError(
                "interpolate needs weights for two steps or more, as in weights={0: [...], 1000: [...]}."
            )
        return WeightPlan(((0, _checked("weights", weights, names)),))
    keys = tuple((step, _checked(f"weights[{step}]", each, names)) for step, each in by_step("weights", weights))
    return WeightPlan(keys, curve or "")


def _checked(argument: str, weights: Any, names: Sequence[str | None]) -> tuple[float, ...]:
    values = weights.tolist() if hasattr(weights, "tolist") else weights
    if isinstance(values, Mapping):
        if None in names or set(values) != set(names):
            raise HeadraceError(
                f"{argument} names {brief(list(values))}, but the sources' names are {brief(list(names))}. Name each "
                "source once, with a weight of 0 if it is not wanted. For steps, give {step: [weights]}."
            )
        values = [values[name] for name in names]
    if not isinstance(values, list | tuple) or len(values) != len(names):
        raise HeadraceError(
            f"{argument} must be a list of {len(names)} numbers, one for each dataset, but is {brief(values)}."
        )
    for value in values:
        if not isinstance(value, Real) or not math.isfinite(value) or float(value) < 0:
            raise HeadraceError(f"Each weight must be a finite number, 0 or more, but one is {brief(value)}.")
    if not any(values):
        raise HeadraceError(f"All the {argument} are zero. Give at least one source a weight above zero.")
    return tuple(map(float, values))
