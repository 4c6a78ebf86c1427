"""Runs the Python in the README and the manual, a page at a time, with stand-ins for what a page takes as given."""

import re
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import webdataset
import zstandard
from PIL import Image
from pyarrow import parquet, table
from torch.distributed.device_mesh import init_device_mesh

import headrace
from headrace.lightning.example import TinyLanguageModel
from tests.samples import write
from tests.topology.ranks import in_process

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def code_in(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [code for code in blocks if "StreamingTrainer" not in code]  # tests/trainers runs those.


def chat(number):
    return {"input_ids": np.arange(1 + number), "labels": np.arange(1 + number)}


def write_data():
    tokens = np.random.default_rng(0).integers(0, 256, (2, 50, 900))
    write("data/tokens", tokens[0])
    write("data/more-tokens", tokens[1])
    write("data/chats", map(chat, range(20)))
    write("data/rows", [{"id": number, "label": number % 10, "image": 0} for number in range(200)])
    write("data/masks", [dict.fromkeys(["image", "mask"], np.arange(256).reshape(16, 16))] * 4)
    write("data/readings", [{"sensor": number // 200, "value": float(number)} for number in range(1000)])
    write("data/pictures", [{"image": Image.new("L", (300, 250)), "label": 0}] * 4)
    write("data/blocks", tokens[0, :, :20].repeat(8, axis=0))
    for folder in ("raw/anna", "photos", "hub/data"):
        Path(folder).mkdir(parents=True)
    Path("raw/anna/hello.flac").write_bytes(b"fLaC")
    Image.new("RGB", (9, 9)).save("photos/cat.png")
    for number in range(32):
        Path(f"pets/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 9)).save(f"pets/{number % 2}/{number}.jpg")
    Path("hub/rows.jsonl.zst").write_bytes(zstandard.compress(b'{"text": "a"}'))
    parquet.write_table(table({"text": ["a"]}), "hub/data/train-0.parquet")
    with webdataset.TarWriter("hub/train-0000.tar") as shard:
        shard.write({"__key__": "a", "txt": "a"})


@pytest.fixture
def stand_ins(s3_folder, gcs_folder, http_folder, tmp_path, monkeypatch):
    """What each example address and device is replaced with."""
    monkeypatch.chdir(tmp_path)
    write_data()
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_folder.endpoint)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs_folder.endpoint)
    for folder in (s3_folder, gcs_folder, http_folder):
        folder.upload(tmp_path)
    return {
        r"s3://(bucket/data|bucket/train|data/train)": f"{s3_folder.url}/data/blocks",
        "s3://bucket/laion-mds": f"{s3_folder.url}/data/rows",
        "s3://bucket/photos/\\*": f"{s3_folder.url}/pets/*",
        "s3://bucket/clips/\\*": f"{s3_folder.url}/raw/*",
        "s3://bucket/c4": f"{s3_folder.url}/hub",
        "s3://bucket/scans": f"{s3_folder.url}/scans",
        "s3://corpus": s3_folder.url,
        "http://minio:9000": s3_folder.endpoint,
        "gs://public-bucket/train": f"{gcs_folder.url}/data/rows",
        "https://example.com/train": f"{http_folder.url}/data/rows",
        r"https://host/shards/train-\{0000..0999\}": f"{http_folder.url}/hub/train-{{0000..0000}}",
        "hf://datasets/OWNER/NAME": "hub",
        "corpus/pile_text_document": "data/tokens",
        "devices=6": "devices=1, max_epochs=1",
        r'"cuda", \(2, 4, 2\)': '"cpu", (1, 1, 1)',
    }


@pytest.mark.parametrize("page", [page for page in PAGES if code_in(page)], ids=lambda page: page.name)
def test_the_code_runs(page, stand_ins):
    in_process(run_page, page, stand_ins)  # A page may start process groups, which must not outlive it.


def run_page(page, stand_ins):
    names = {"__name__": "manual"}
    if page.name != "README.md":  # That one must stand alone.
        names |= {name: getattr(headrace, name) for name in headrace.__all__ if name != "map"}
        names |= {"headrace": headrace, "L": L, "torch": torch, "Image": Image, "TinyLanguageModel": TinyLanguageModel}
        names |= {"model": TinyLanguageModel(), "dataset": headrace.StreamingDataset("data/blocks"), "preprocess": str}
        names |= {"fabric": L.Fabric(accelerator="cpu"), "path": "fabric.ckpt", "init_device_mesh": init_device_mesh}
        names |= {"tokenize_chat": chat, "conversations": range(20)}
    for code in code_in(page):
        for pattern, stand_in in stand_ins.items():
            code = re.sub(pattern, stand_in, code)
        assert not re.search(r'"(https?|hf)://(?!127\.0\.0\.1)', code), "This address needs a stand-in."
        if "init_device_mesh" in code:
            torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
        try:
            exec(compile(code, str(page), "exec"), names)
        finally:
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
