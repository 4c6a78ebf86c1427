"""Which code is the user's own, and which of it a function can reach. Nothing is imported or run to find out."""

import dis
import os
import site
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, resolve_name
from itertools import accumulate
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[2]),
    )
)


@lru_cache(maxsize=1024)
def is_users_file(filename: str | None) -> bool:
    return filename is not None and not filename.startswith((*_LIBRARIES, "<frozen"))


def is_users_module(module: object) -> bool:
    members = vars(module) if isinstance(module, ModuleType) else {}
    path = members.get("__file__") or next(iter(members.get("__path__", ())), None)
    return members.get("__name__") == "__main__" or is_users_file(path)


def names_in(code: CodeType) -> set[str]:
    return {name for each in _nested(code) for name in each.co_names}


def used_by(function: FunctionType) -> Iterator[Any]:
    """The values and the code that one of the user's functions depends on, apart from its closure."""
    code, scope = function.__code__, function.__globals__
    names = names_in(code)
    yield code
    yield [function.__defaults__, function.__kwdefaults__]
    yield {name: narrowed(scope[name], names) for name in sorted(names & scope.keys())}
    if imported := code_of_modules(_imports_in(code, scope.get("__package__"))):
        yield imported


def narrowed(value: Any, names: set[str], above: tuple[Any, ...] = ()) -> Any:
    """In place of one of the user's modules, the members of it that a function names, as in `helper.clean`."""
    if not is_users_module(value) or "getattr" in names:
        return value
    if value in above:
        return value.__name__
    members = vars(value)
    return {name: narrowed(members[name], names, (*above, value)) for name in sorted(names & members.keys())} or value


def code_of_modules(names: Iterable[str]) -> dict[str, CodeType | None]:
    """All the code of those modules that are the user's, and of the user's modules that they import."""
    found: dict[str, CodeType | None] = {}
    waiting = sorted(names)
    while waiting:
        name = waiting.pop()
        if name not in found and (path := _source_of(name)):
            with suppress(SyntaxError, OSError):  # Importing it will say so.
                found[name] = code = SourceFileLoader(name, path).get_code(name)
                package = name if path.endswith("__init__.py") else name.rpartition(".")[0]
                waiting += sorted(_imports_in(code, package)) if code else ()
    return found


def _source_of(name: str) -> str | None:
    top, *rest = name.split(".")
    try:
        spec = find_spec(top)  # Of a dotted name, this would import the parents.
    except (ImportError, ValueError):
        return None
    paths = [spec.origin] if spec and spec.origin and not rest else []
    for folder in (spec and rest and spec.submodule_search_locations) or ():
        paths += [os.path.join(folder, *rest, "__init__.py"), os.path.join(folder, *rest) + ".py"]
    return next((path for path in paths if path.endswith(".py") and is_users_file(path) and os.path.isfile(path)), None)


def _imports_in(code: CodeType, package: str | None) -> set[str]:
    found: set[str] = set()
    for each in _nested(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError):
                    name = resolve_name("." * level.argval + step.argval, package)
                    found.update(accumulate(name.split("."), "{}.{}".format))
                    found.update(f"{name}.{member}" for member in members.argval or ())
    return found


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(inner for each in code.co_consts if isinstance(each, CodeType) for inner in _nested(each))]
