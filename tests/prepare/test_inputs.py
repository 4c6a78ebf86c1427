import functools
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from headrace import HeadraceError, list_files
from headrace.prepare.inputs.fingerprint import Fingerprint

NAMES = ["a.jpg", "b.png", "x/a.jpg", "x/y/c+d.jpg", "x/y/z/[1].jpg", "xy/a1.txt"]


@pytest.fixture
def tree(tmp_path):
    for name in [*NAMES, ".hidden", ".git/config"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize("pattern", ["**/*", "*", "*.jpg", "**/*.jpg", "x/**/*.jpg", "*/a?.*", "[!a].*", "**/[[]1].*"])
def test_list_files_matches_as_pathlib_does(tree, pattern):
    expected = [path for path in tree.glob(pattern) if path.relative_to(tree).as_posix() in NAMES]
    assert list_files(tree, pattern) == sorted(expected, key=str)


def test_list_files_follows_links_but_not_round_in_circles(tree):
    (tree / "x" / "linked").symlink_to(tree / "xy")
    (tree / "x" / "y" / "up").symlink_to(tree / "x")
    assert [path.name for path in list_files(tree / "x")] == ["a.jpg", "a1.txt", "c+d.jpg", "[1].jpg"]
    assert list_files(tree, ".*") == [tree / ".hidden"]


@pytest.mark.parametrize(("folder", "pattern"), [("", "*.gif"), ("missing", "*"), ("", "[z-a]"), ("", None)])
def test_list_files_never_gives_nothing(tree, folder, pattern):
    with pytest.raises(HeadraceError, match="pattern"):
        list_files(tree / folder, pattern)


def digest(source):
    scope = {"functools": functools, "np": np, "threading": threading, "os": os, "__name__": "__main__"}
    exec(compile(source, "notebook", "exec"), scope)
    return Fingerprint().add(scope["fn"]).hex()


@pytest.mark.parametrize(
    "source",
    [
        "fn = lambda x: x + {}",
        "def fn(x, y={}): return y",
        "SIZE = {}\ndef fn(x): return [SIZE for _ in x]",
        "def helper(): return {}\ndef fn(x): return helper()",
        "@functools.cache\ndef helper(): return {}\ndef fn(x): return helper()",
        "fn = (lambda y: lambda x: y)({})",
        "fn = functools.partial(max, np.full(3, {}))",
        "class A:\n def __call__(self, x): return {}\nfn = A()",
        "class A:\n @staticmethod\n def f(): return {}\nclass B(A):\n def g(self, x): pass\nfn = B().g",
        "fn = functools.partial(max, np.array([({}, 2)], 'i4,M8[s]')[::-1], threading.Lock())",
        "class A: pass\nfn = A(); fn.me = fn; fn.lock = threading.Lock(); fn.sizes = dict(a=set([{}]))",
    ],
)
def test_a_function_is_known_by_its_code_and_values_but_not_its_place(source):
    assert digest(source.format(1)) == digest("# A comment.\n\nUNUSED = 5\n" + source.format(1))
    assert digest(source.format(1)) != digest(source.format(2))


def test_digests_are_the_same_in_every_process():
    source = """
import dataclasses, enum, logging, os, re
from pathlib import Path
from headrace.prepare.inputs.fingerprint import Fingerprint
Colour = enum.Enum("Colour", "RED GREEN")
@dataclasses.dataclass
class Config:
    words: frozenset = frozenset("some words".split())
    colour: Colour = Colour.RED
config, log, pattern = Config(), logging.getLogger("mine"), re.compile("a+")
from os import environ
from random import choice, random
from numpy.random import rand
import boto3
login = {"aws_access_key_id": "testing", "aws_secret_access_key": str(random())}
client = boto3.client("s3", endpoint_url="http://127.0.0.1:1", **login)
def fn(x): return x in {"a", "b", "c"}, choice, random, rand, client, config, log, pattern, environ, Path, os.getpid()
print(Fingerprint().add(fn).hex())
"""
    runs = (
        subprocess.check_output([sys.executable, "-c", source], env=os.environ | {"PYTHONHASHSEED": n}) for n in "123"
    )
    assert len(set(runs)) == 1
