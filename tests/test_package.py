"""The package as users get it: built, installed somewhere else, and run from outside the checkout."""

import inspect
import os
import re
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from importlib import import_module
from importlib.metadata import requires, version
from pathlib import Path

import pytest

import headrace

ROOT = Path(__file__).parent.parent


def run(*command, cwd=None):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed(requirement, folder):
    """A new environment with only headrace of its own. It borrows this one's dependencies, but not its .pth files."""
    venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    options = ("--no-deps", "--no-build-isolation", "--ignore-installed", "--no-index")
    run(folder / "bin/python", "-m", "pip", "install", *options, requirement)
    assert run(folder / "bin/python", "-c", "import headrace; print(headrace.__file__)").startswith(str(packages))
    return folder / "bin"


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "repository"
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def assert_demo_succeeds(output):
    assert re.search(r"All \d{3} steps held the same 48 blocks", output)
    first, last = map(float, re.search(r"loss went from ([\d.]+) to (\d+\.\d+)", output).groups())
    assert last < first / 2


def test_the_demo_runs_from_a_built_wheel(repository, tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=repository)
    (wheel,) = repository.glob("dist/*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names} == {"headrace", f"headrace-{headrace.__version__}.dist-info"}
    assert "headrace/py.typed" in names
    assert_demo_succeeds(run(installed(wheel, tmp_path / "environment") / "headrace", "demo", cwd=tmp_path))


def test_the_demo_runs_from_a_git_install(repository, tmp_path):
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
        run("git", *command.split(), cwd=repository)
    python = installed(f"git+{repository.as_uri()}", tmp_path / "environment") / "python"
    assert_demo_succeeds(run(python, "-m", "headrace", "demo", cwd=tmp_path))


def test_no_dependency_has_an_upper_pin():
    assert not [each for each in requires("headrace") if re.search("<|==|~=", each.partition(";")[0])]


def test_the_lower_layers_load_neither_torch_nor_lightning():
    imports = "import headrace.formats.opening, headrace.order.schedule; from headrace import Shuffle, optimize"
    assert (
        run(sys.executable, "-c", f"{imports}; import sys; print({{'torch', 'lightning'}} & set(sys.modules))")
        == "set()\n"
    )


def test_every_public_name_loads_and_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text()
    for name in headrace.__all__:
        assert getattr(headrace, name).__doc__
        assert re.search(rf"^#+ .*`{name}`", reference, re.MULTILINE), name


def test_the_reference_lists_import_paths_that_work_and_every_argument():
    reference = (ROOT / "docs/api.md").read_text()
    rows = re.findall(
        r"^\| `(headrace[\w.]*)` \| (.*) \|$", reference.partition("LitData's import paths")[2], re.MULTILINE
    )
    listed = {module: re.findall(r"`(\w+)`", names) for module, names in rows}
    for module, names in listed.items():
        assert all(getattr(import_module(module), name).__doc__ for name in names)
    for module in ("headrace.streaming", "headrace.streaming.item_loader"):
        assert sorted(listed[module]) == sorted(import_module(module).__all__)
    from_torch = {"pin_memory_device", "sampler", "batch_sampler"}
    for name in set(headrace.__all__) - {"HeadraceError"}:
        signature = re.search(rf"^{name}\((.*?)\)$", reference, re.MULTILINE | re.DOTALL)[1]
        arguments = inspect.signature(getattr(headrace, name)).parameters.keys() - from_torch
        assert arguments <= set(re.findall(r"\w+", signature)), name


def test_the_version_is_the_packages_and_has_its_changes_listed():
    assert headrace.__version__ == version("headrace")
    assert f"\n## {headrace.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
