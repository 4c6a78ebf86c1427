"""Every public name has a docstring with an example, and the examples give what they show."""

import doctest
import inspect
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import headrace
import headrace.lightning
from headrace.lightning.example import TinyLanguageModel
from tests.samples import write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")

REFERENCE = (Path(__file__).parent.parent / "docs/api.md").read_text()
NAMES = {name: getattr(headrace, name) for name in headrace.__all__}


def public_objects():
    """With the methods that the reference lists under each class's signature."""
    found = NAMES | {"callbacks": headrace.lightning.callbacks, "TinyLanguageModel": TinyLanguageModel}
    for owner in ("StreamingDataset", "StreamingDataLoader", "StreamingSampler", "DataMonitor"):
        block = re.search(rf"```text\n{owner}\((.*?)```", REFERENCE, re.DOTALL)[1]
        methods = [name for name in re.findall(r"  \.(\w+)", block) if hasattr(NAMES[owner], name)]
        assert methods
        found |= {f"{owner}.{name}": getattr(NAMES[owner], name) for name in methods}
    return found | {"Topology.detect": headrace.Topology.detect}


@pytest.mark.parametrize("name", public_objects())
def test_the_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("rows", [{"id": number, "label": number % 10, "text": "a"} for number in range(100)])
    write("documents", [np.full(length, length) for length in range(1, 21)])
    names = NAMES | {"headrace": headrace, "torch": torch}
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(public_objects()[name]), names, name, None, None)
    report = io.StringIO()
    result = doctest.DocTestRunner().run(test, out=report.write)
    assert result.attempted
    assert not result.failed, report.getvalue()
