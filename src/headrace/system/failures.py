"""Errors from users' code: telling a fault of the system from the code's own, and keeping an error's type."""

import copyreg
import errno
import inspect
import os
import pickle
import pkgutil
from contextlib import suppress
from functools import cache
from typing import Any, cast

from headrace.errors import HeadraceError

_LONGEST_CHAIN = 20
_MEMORY = "The system is out of memory", "Use fewer workers or a smaller batch, or give the job more memory."
_THREADS = "The system allows no more threads or processes", "Raise `ulimit -u`, or use fewer workers."
_FILES = "The system allows no more open files", "Raise `ulimit -n`, and close the files that a transform opens."
_SPACE = "The system is out of disk space or shared memory", "Free some, or raise the limit."
_DISK = "A disk or a mount has failed", "Check it, and resume from the last checkpoint."
_BY_NUMBER = {
    errno.ENOMEM: _MEMORY,
    errno.ENOBUFS: _MEMORY,
    errno.EAGAIN: _THREADS,
    errno.EMFILE: _FILES,
    errno.ENFILE: _FILES,
    errno.ENOSPC: _SPACE,
    errno.EDQUOT: _SPACE,
    errno.EFBIG: _SPACE,
    errno.EIO: _DISK,
    errno.ESTALE: _DISK,
}
# Python's threads, and libraries in C++ such as torch, OpenCV and Arrow, give only a text.
_BY_TEXT = {
    "can't start new thread": _THREADS,
    "can't allocate memory": _MEMORY,
    "not enough memory": _MEMORY,
    "out of memory": _MEMORY,
    "insufficient memory": _MEMORY,
    "std::bad_alloc": _MEMORY,
    **{os.strerror(number).lower(): fault for number, fault in _BY_NUMBER.items() if number != errno.EFBIG},
}


def raise_if_system_fault(error: BaseException) -> None:
    """Raise a `HeadraceError` if this error, or one that led to it, is for lack of memory, threads, files or disk."""
    link: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):
        if not isinstance(link, Exception) or isinstance(link, HeadraceError):
            return
        fault = _system_fault(link)
        if fault:
            raise recast(error, f"{fault[0]}: {link!r}. {fault[1]}") from error
        link = link.__cause__ or link.__context__


def _system_fault(error: BaseException) -> tuple[str, str] | None:
    if isinstance(error, MemoryError):
        return _MEMORY
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return _BY_NUMBER.get(error.errno)
    if isinstance(error, ValueError | LookupError | TypeError | AssertionError):  # Their texts quote the data.
        return None
    text = str(error).lower()
    return next((fault for sign, fault in _BY_TEXT.items() if sign in text), None)


def recast(error: BaseException, message: str) -> HeadraceError:
    """A `HeadraceError` with this message, which is also of the error's own type and has its attributes."""
    new = _combined_with_first(type(error).__mro__)(message)
    for name, value in _attributes(error).items():
        with suppress(Exception):
            setattr(new, name, value)
    new.headrace_message = message
    if isinstance(new, SyntaxError):  # Pillow raises these, and a traceback shows this in place of `str`.
        new.msg = message
    return new


def pickled_error(error: Exception) -> bytes:
    """For another process, which can then catch it by its type even if it can't be pickled as it is."""
    with suppress(Exception):
        pickled = pickle.dumps(error)
        if str(pickle.loads(pickled)) == str(error):
            return pickled
    return pickle.dumps(recast(error, str(error)))


class _CombinedClass(type):
    """Lets pickle make these classes again: torch's workers send an error's class, not the error."""


class _RecastError(HeadraceError):
    def __init__(self, message: str) -> None:
        self.args, self.headrace_message = (message,), message

    def __str__(self) -> str:
        return self.headrace_message

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {}
        for name, value in _attributes(self).items():
            with suppress(Exception):
                attributes[name] = pickle.loads(pickle.dumps(value))
        return type(self), (self.headrace_message,), attributes


def _attributes(error: BaseException) -> dict[str, Any]:
    """Without an `AttributeError`'s `obj`, which may be a whole dataset."""
    built_in = [name for name, _ in inspect.getmembers(type(error), inspect.ismemberdescriptor) if name != "obj"]
    values = {name: getattr(error, name, None) for name in ("args", *built_in) if not name.startswith("__")}
    return {name: value for name, value in values.items() if value is not None} | vars(error)


def _combined_with_first(kinds: tuple[type, ...]) -> type[_RecastError]:
    for kind in kinds:
        # A StopIteration would end the user's loop in silence.
        if issubclass(kind, Exception) and not issubclass(kind, StopIteration | _RecastError):
            with suppress(Exception):  # Some classes can't be subclassed, or made from a message.
                return _combined(cast(type, kind))
    return _RecastError


@cache
def _combined(kind: type) -> type[_RecastError]:
    combined: Any = _CombinedClass(kind.__name__, (_RecastError, kind), {"__module__": "headrace"})
    combined("")
    return combined  # type: ignore[no-any-return]


def _combined_by_name(names: list[str]) -> type[_RecastError]:
    kinds = []
    for name in names:
        with suppress(Exception):  # A class that was defined inside a function has no name to be found by.
            kinds.append(pkgutil.resolve_name(name))
    return _combined_with_first(tuple(kinds))


def _reduce_class(combined: type) -> tuple[Any, ...]:
    return _combined_by_name, ([f"{kind.__module__}:{kind.__qualname__}" for kind in combined.__bases__[1].__mro__],)


copyreg.pickle(_CombinedClass, _reduce_class)
