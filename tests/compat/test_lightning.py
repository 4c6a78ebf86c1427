"""Each private name that compat/lightning.py, torch_distributed.py and xla.py use is in the library's own source."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest
import torch

import headrace.compat

# Lightning 2.5 added this. Setting it does nothing in earlier releases.
NEWER = {"_restart_stage"}


@pytest.mark.parametrize(
    ("module", "library", "folders"),
    [
        ("lightning", "lightning", ("pytorch", "fabric")),
        ("torch_distributed", "torch", ("distributed/distributed_c10d.py", "nn/parallel", "_C")),
        ("xla", "torch_xla", ("",)),
    ],
)
def test_each_private_name_exists(module, library, folders):
    spec = importlib.util.find_spec(library)
    if spec is None:
        pytest.skip("Run by `nox -s xla`.")
    places = [Path(spec.origin).parent / folder for folder in folders]
    files = [file for place in places for file in ([place] if place.is_file() else place.rglob("*.py*"))]
    words = {word for file in files if file.suffix != ".pyc" for word in re.findall(r"\b_\w+", file.read_text())}
    words |= set(dir(torch.distributed.ProcessGroup))  # It is written in C++.
    tree = ast.parse((Path(headrace.compat.__file__).parent / f"{module}.py").read_text())
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    used = {node.attr for node in attributes if re.match("_[^_]", node.attr) and ast.unparse(node.value) != "self"}
    assert len(used) > 3
    assert used - words <= NEWER
