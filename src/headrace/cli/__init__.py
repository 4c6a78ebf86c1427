"""The `headrace` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`.

Those modules import torch only inside `run`, so that `--help` answers at once.
"""

import argparse
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from headrace import __version__
from headrace.cli.commands import bench, cache, convert, demo, info, optimize, show, verify
from headrace.cli.display.terminal import plain
from headrace.errors import HeadraceError, HeadraceWarning

_COMMANDS = {
    "demo": demo,
    "optimize": optimize,
    "convert": convert,
    "info": info,
    "show": show,
    "verify": verify,
    "bench": bench,
    "cache": cache,
}
_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141
# The library's advice names keyword arguments. For each flag that a command may have, its words for them.
_FLAGS = {
    "allow_pickle": {"allow_pickle=True": "--allow-pickle"},
    "columns": {"with columns=": "with --columns"},
    "block_size": {
        "item_loader=TokensLoader(block_size)": "--block-size",
        "without TokensLoader": "without --block-size",
    },
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"{self.prog}: error: {plain(message)}. See {self.prog} --help.\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="headrace", description="Stream training data into PyTorch Lightning.")
    parser.add_argument("--version", action="version", version=f"headrace {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__))
    arguments, rest = parser.parse_known_args(argv)
    # Older versions of argparse lose the indices in `show DATASET --json 7`.
    if "more" in arguments and not any(re.match(r"-\D", each) for each in rest):
        arguments.more = [*arguments.more, *rest]
    elif rest:
        # Only the flag is repeated: the value of a misspelt --storage-options may hold a key.
        flag = next((each for each in rest if each.startswith("--")), rest[0])
        parser.error(f"unrecognized argument {flag.partition('=')[0]}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run(arguments)
    except BrokenPipeError:
        _discard_output()
        return _PIPE_CLOSED
    except (HeadraceError, OSError) as error:
        # Only the demo's errors quote a log.
        _report("error", in_flags(str(error), arguments), one_line=arguments.command != "demo")
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _run(arguments: argparse.Namespace) -> None:
    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        _report("warning", str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("default", HeadraceWarning)
        warnings.showwarning = show_warning
        try:
            _COMMANDS[arguments.command].run(arguments)
        finally:
            try:
                sys.stdout.flush()
            except OSError:
                _discard_output()
                raise


def _discard_output() -> None:
    """Python flushes once more as it exits, which would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def in_flags(message: str, arguments: argparse.Namespace) -> str:
    for name in _FLAGS.keys() & vars(arguments).keys():
        for words, flag in _FLAGS[name].items():
            message = message.replace(words, flag)
    return message


def _report(kind: str, message: str, *, one_line: bool = True) -> None:
    lines = [re.sub(r"\n\s*", " ", message)] if one_line else message.split("\n")
    print(f"headrace: {kind}: " + "\n".join(map(plain, lines)), file=sys.stderr)
