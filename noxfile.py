"""The project's checks, each of which sets up what it needs. Run one with `nox -s NAME`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.sessions = ["lint", "tests"]
# nox puts only its own environments on the path, and uv may have been installed beside it.
os.environ["PATH"] = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])

ENVIRONMENTS = Path(".nox").absolute()
TESTED_TORCH = "torch==2.13.0"
# Peers write the tests' data. The examples that they ship need gigabytes of other packages, which are left out.
LITDATA = ("litdata==0.2.78", "obstore", "tifffile", "zstd")
MOSAIC = ("mosaicml-streaming==0.13.0", "catalogue", "python-snappy")
VISION = ("torch==2.14.1", "torchvision==0.29.1", "albumentations>=2.0,<2.1")
PEERS = (LITDATA[0], "zstd", "iceoryx2", "msgpack", "datasets==5.2.0", "webdataset==1.0.2", "zephon==0.2.0")
TRANSFORMERS = ("transformers==5.27.1",)
LITGPT = ("litgpt==0.5.13",)
AZURITE = "azurite@3.35.0"
OLDEST_PYTHON = "3.10"
TEST_TOOLS = ("pytest>=8", "pytest-timeout>=2.3", "hypothesis>=6.100", "psutil>=5.9")
# Importing torch_xla, or making any Trainer beside it, would otherwise ask a cloud's metadata server.
XLA_ON_CPU = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v4-8"}
# uv installs no bytecode, and tests that start interpreters should not each compile torch anew.
KEEP_BYTECODE = {"PYTHONDONTWRITEBYTECODE": None}
# Those that depend most on the releases of torch and Lightning.
CORE_TESTS = (
    "tests/making/test_beside_torch.py",
    "tests/making/test_private_names.py",
    "tests/lightning/test_resume.py",
    "tests/lightning/test_any_hook.py",
    "tests/lightning/test_evaluation.py",
    "tests/compat/test_lightning.py",
    "tests/topology/test_detection.py",
    "tests/topology/test_fabric.py",
    "tests/topology/test_plain_loader.py",
)


def find_python(version):
    """An interpreter of that version, from the PATH or from pyenv, whose shims exist even for inactive versions."""
    candidates = [shutil.which(f"python{version}")]
    if shutil.which("pyenv"):
        root = subprocess.run(["pyenv", "root"], capture_output=True, text=True, timeout=60).stdout.strip()
        candidates += sorted(Path(root).glob(f"versions/{version}.*/bin/python"))
    for candidate in filter(None, candidates):
        if subprocess.run([candidate, "--version"], capture_output=True, timeout=60).returncode == 0:
            return str(candidate)
    return None


def environment(session, name, *installs):
    """The `bin` of a virtual environment that is kept between runs, after each of these `pip install`s."""
    folder = ENVIRONMENTS / name
    if not (folder / "bin" / "pip").exists():
        session.run(sys.executable, "-m", "venv", str(folder))
    for arguments in installs:
        session.run(str(folder / "bin" / "pip"), "install", "--quiet", *arguments)
    return folder / "bin"


def borrowing(session, name, lender, *installs):
    """An environment that takes from another whatever it has no quarrel with."""
    tools = environment(session, name)
    (packages,), (borrowed,) = (each.parent.glob("lib/*/site-packages") for each in (tools, lender))
    (packages / "base.pth").write_text(f"import site; site.addsitedir({str(borrowed)!r})\n")
    return environment(session, name, *installs)


def fresh_environment(session, name, python, *arguments):
    """The interpreter of an environment that uv resolves anew on each run."""
    folder = ENVIRONMENTS / name
    session.run("uv", "venv", "--clear", "--python", python, str(folder))
    session.run("uv", "pip", "install", "--quiet", "--python", str(folder / "bin" / "python"), *arguments)
    return str(folder / "bin" / "python")


_development = []


def development(session):
    """One environment for all the checks that can share it."""
    if not _development:
        installs = (TESTED_TORCH, "-e", ".[test,lint]"), ("--no-deps", *LITDATA)
        _development.append(environment(session, "development", *installs))
    return _development[0]


def run_tests(session, *arguments, **variables):
    session.run(str(development(session) / "pytest"), *(session.posargs or arguments), env=KEEP_BYTECODE | variables)


def minio_program(session):
    """MinIO from the PATH, or else from conda-forge."""
    program = shutil.which("minio") or ENVIRONMENTS / "minio" / "bin" / "minio"
    if not Path(program).exists():
        if not shutil.which("micromamba"):
            session.error("This needs minio on the PATH, or micromamba to install it with.")
        prefix = str(ENVIRONMENTS / "minio")
        session.run("micromamba", "create", "--quiet", "--yes", "-p", prefix, "-c", "conda-forge", "minio-server")
    return str(program)


@nox.session(python=False)
def lint(session):
    """Style, types, and the layering of imports."""
    tools = development(session)
    for tool, *arguments in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]):
        session.run(str(tools / tool), *arguments)


@nox.session(python=False)
def tests(session):
    """The suite, with stand-ins for the cloud on loopback."""
    run_tests(session, "--numprocesses=3", "--dist=worksteal", "--durations=10")


@nox.session(python=False)
def minio(session):
    """The S3 tests against a real MinIO."""
    run_tests(session, "-m", "s3", "--numprocesses=2", HEADRACE_TEST_MINIO=minio_program(session))


@nox.session(python=False)
def azure(session):
    """The tests of buckets against Azurite, Microsoft's emulator of Blob Storage. It needs Node 20."""
    folder = ENVIRONMENTS / "azurite"
    program = folder / "node_modules" / ".bin" / "azurite-blob"
    if not program.exists():
        folder.mkdir(parents=True, exist_ok=True)
        session.run("npm", "install", "--silent", "--prefix", str(folder), AZURITE)
    run_tests(session, "-m", "azure", "--numprocesses=2", HEADRACE_TEST_AZURITE=str(program))


@nox.session(python=False)
def mds(session):
    """The tests that have MosaicML Streaming write their data."""
    folder = str(ENVIRONMENTS / "mds")
    pip = str(development(session) / "pip")
    session.run(pip, "install", "--quiet", "--no-deps", "--upgrade", "--target", folder, *MOSAIC)
    run_tests(session, "tests/formats/test_mds.py", PYTHONPATH=folder)


@nox.session(python=False)
def vision(session):
    """Augmentations through the real albumentations and torchvision, which needs a torch of its own."""
    # Compiling all of torch takes longer than these tests do.
    tools = environment(session, "vision", ("--no-compile", *VISION, "-e", ".[images]", *TEST_TOOLS))
    variables = KEEP_BYTECODE | {"NO_ALBUMENTATIONS_UPDATE": "1"}
    session.run(str(tools / "pytest"), *(session.posargs or ["tests/vision"]), env=variables)


@nox.session(python=False)
def trainers(session):
    """Hugging Face's Trainer, on a small real model that it downloads, and litgpt. The two pin different libraries."""
    for name, installs in (("transformers", TRANSFORMERS), ("litgpt", LITGPT)):
        tools = borrowing(session, name, development(session), installs)
        tests = session.posargs or [f"tests/trainers/test_{name}.py"]
        # A borrowed package may name a plugin that its replacement lacks.
        plugins = "-p", "xdist", "-p", "timeout", "--disable-plugin-autoload"
        session.run(str(tools / "python"), "-m", "pytest", *plugins, "--numprocesses=2", *tests, env=KEEP_BYTECODE)


@nox.session(python=False)
def gpu(session):
    """What only a real CUDA GPU can show."""
    if not shutil.which("nvidia-smi"):
        session.skip("This needs an NVIDIA GPU.")
    run_tests(session, "tests/gpu")


@nox.session(python=False)
def benchmark(session):
    """headrace beside other loaders, each with all its dependencies. It takes about 45 minutes and 30 GB of disk."""
    peers = environment(session, "benchmark", (*VISION[:2], "-e", ".[benchmark]", *PEERS))
    mosaic = borrowing(session, "mosaic", peers, MOSAIC[:1])  # It pins older libraries than the others can use.
    options = ("--minio", minio_program(session), "--mosaic-python", str(mosaic / "python"))
    session.run(str(peers / "python"), "-m", "benchmarks.compare", *options, *session.posargs, env=KEEP_BYTECODE)


@nox.session
def xla(session):
    """Trainer and Fabric through XLAStrategy, on two CPU replicas."""
    session.install("torch==2.9.0", "torch_xla==2.9.0", "-e", ".[cli,images,xla]", *TEST_TOOLS)
    session.run(
        "pytest", *(session.posargs or ["tests/xla", "tests/compat/test_lightning.py"]), env=XLA_ON_CPU | KEEP_BYTECODE
    )


@nox.session(python=False)
def newest(session):
    """The newest Lightning, torch and transformers, so that a change in the private names that we use shows at once."""
    wanted = "-e", ".[cli,images,transformers]", "pytest-xdist", *TEST_TOOLS
    python = fresh_environment(session, "newest", sys.executable, "--upgrade", *wanted)
    tests = session.posargs or (*CORE_TESTS, "tests/trainers/test_transformers.py")
    session.run(python, "-m", "pytest", "--numprocesses=2", "--dist=worksteal", *tests, env=KEEP_BYTECODE)


@nox.session(python=False)
def lower_bounds(session):
    """The oldest Python, and the oldest release of each dependency that pyproject.toml allows."""
    python = find_python(OLDEST_PYTHON)
    if python is None or not shutil.which("uv"):
        session.skip(f"This needs uv, and Python {OLDEST_PYTHON} on the PATH or in pyenv.")
    # Lightning 2.2.0 imports pkg_resources, which setuptools has since dropped.
    wanted = "-e", ".[images]", "setuptools>=70,<81", "pytest-xdist>=3.5", *TEST_TOOLS
    inside = fresh_environment(session, "lower_bounds", python, "--resolution", "lowest-direct", *wanted)
    tests = session.posargs or CORE_TESTS
    session.run(inside, "-m", "pytest", "--numprocesses=2", "--dist=worksteal", *tests, env=KEEP_BYTECODE)
