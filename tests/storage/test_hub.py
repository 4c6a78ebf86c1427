"""The Hub's real client, against a stand-in on loopback."""

import hashlib
import io
import json
import logging
import math
import os
import pickle
import re
import time
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from huggingface_hub import constants

from headrace import HeadraceError, StreamingDataLoader, StreamingDataModule, StreamingDataset, TokensLoader
from headrace.cli import main
from headrace.storage.locations import open_store
from tests.storage.web import WebServer, serve_file
from tests.topology.ranks import join_group, on_ranks
from tests.training import Recorder, quiet_trainer

REPOSITORY = "hf://datasets/mill/weirs"
TOKEN = "hf_secretsecret"


class Hub:
    """One private repository, as huggingface_hub's `file_download.py` and the Hub's page on rate limits describe it.

    Listings come in pages. Large files come from another host, except that a client which asks for Xet's file info
    gets that and no redirect. Text files come from the Hub's own host.
    """

    def __init__(self, blobs):
        self.blobs, self.commits, self.refs = blobs, {}, {}
        self.requests, self.downloads, self.busy, self.signature = [], [], 0, "first"
        self.limited_until = 0

    def push(self, files, ref="main"):
        commit = hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()
        for data in files.values():
            (self.blobs / hashlib.sha1(data).hexdigest()).write_bytes(data)
        self.commits[commit] = self.commits.get(self.refs.get(ref), {}) | files
        self.refs[ref] = commit
        return commit

    def download(self, handler):
        self.downloads.append(handler.headers)
        return serve_file(self.blobs, handler) if handler.path.endswith(self.signature) else handler.answer(403)

    def respond(self, handler):
        address, body = urlsplit(handler.path), handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        self.requests.append(address.path)
        if self.busy:
            self.busy -= 1
            return handler.answer(503)
        if (left := self.limited_until - time.monotonic()) > 0:
            return handler.answer(429, headers={"RateLimit": f'"api";r=0;t={math.ceil(left)}'})
        if address.path.startswith("/api/resolve-cache/"):
            handler.path = address.path.removeprefix("/api/resolve-cache")
            return serve_file(self.blobs, handler)
        parts = re.fullmatch(r"(?:/api)?/datasets/mill/weirs/([\w-]+)/([^/]+)/?(.*)", address.path)
        if not parts or handler.headers.get("Authorization") != f"Bearer {TOKEN}":
            return handler.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        action, revision, path = map(unquote, parts.groups())
        if (commit := self.refs.get(revision, revision)) not in self.commits:
            return handler.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = {
            name: {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in self.commits[commit].items()
        }
        if action == "revision":
            return handler.answer(200, json.dumps({"id": "mill/weirs", "sha": commit}).encode())
        if action == "paths-info":
            paths = json.loads(body)["paths"] if body.startswith(b"{") else parse_qs(body.decode())["paths"]
            return handler.answer(200, json.dumps([files[each] for each in paths if each in files]).encode())
        if action == "resolve" and path in files:
            headers = {"X-Repo-Commit": commit, "X-Linked-Size": files[path]["size"], "X-Linked-Etag": "x"}
            if path.endswith(".jsonl"):
                return handler.answer(307, headers={"Location": f"/api/resolve-cache/{files[path]['oid']}"})
            if "xet-fileinfo" in handler.headers.get("Accept", ""):
                return handler.answer(200, b"{}", headers)
            location = f"{self.cdn}/{files[path]['oid']}?Signature={self.signature}"
            return handler.answer(302, headers=headers | {"Location": location})
        prefix, query = f"{path}/".lstrip("/"), parse_qs(address.query)
        inside = {name[len(prefix) :]: entry for name, entry in files.items() if name.startswith(prefix)}
        if action != "tree" or not inside:
            return handler.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        recursive, start = query["recursive"][0], int(query.get("cursor", [0])[0])
        entries = [entry for name, entry in inside.items() if recursive.lower() == "true" or "/" not in name]
        entries += [{"type": "directory", "path": prefix + n.split("/")[0], "oid": "0"} for n in inside if "/" in n]
        link = f'<{self.url}{address.path}?recursive={recursive}&cursor={start + 2}>; rel="next"'
        page = json.dumps(entries[start : start + 2]).encode()
        return handler.answer(200, page, {"Link": link} if entries[start + 2 :] else {})


def parquet(ids):
    pq.write_table(pa.Table.from_pylist([{"id": n, "ids": [n] * 3} for n in ids]), file := io.BytesIO(), 4)
    return file.getvalue()


def ids_in(location, **options):
    return [row["id"] for row in StreamingDataset(location, **options)]


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    hub = Hub(tmp_path_factory.mktemp("blobs"))
    with WebServer(hub.respond) as server, WebServer(hub.download) as cdn:
        hub.url, hub.cdn = server.url, cdn.url.replace("127.0.0.1", "localhost")
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        # The client has read its settings already.
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False, raising=False)
        monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(hub.blobs / "token"))
        files = {f"data/é {n}.parquet": parquet(range(8 * n, 8 * n + 8)) for n in range(3)}
        hub.first = hub.push(files | {"README.md": b"", ".gitattributes": b""})
        yield hub


def test_a_repository_a_folder_a_glob_and_a_file(hub):
    wanted = {"": 24, "/": 24, "/data": 24, "/**/*[01].parquet": 16, "@main/data/é 0.parquet": 8}
    assert {end: ids_in(REPOSITORY + end) for end in wanted} == {end: list(range(n)) for end, n in wanted.items()}
    blocks = StreamingDataset(REPOSITORY, item_loader=TokensLoader(6))
    assert [block["ids"].tolist() for block in blocks] == [[n] * 3 + [n + 1] * 3 for n in range(0, 24, 2)]


@pytest.mark.parametrize("spelling", ["refs/convert/parquet", quote("refs/convert/parquet", safe=""), "~parquet"])
def test_a_revision_with_slashes(hub, spelling):
    hub.push({"default/0.parquet": parquet([7])}, "refs/convert/parquet")
    assert ids_in(f"{REPOSITORY}@{spelling}") == ids_in(f"{REPOSITORY}@{spelling}/default/*.parquet") == [7]


def test_a_push_during_the_run_changes_nothing_in_any_worker(hub):
    dataset = StreamingDataset(REPOSITORY, columns=["id"])
    copy = pickle.loads(pickle.dumps(dataset._headrace_source))
    hub.push({"data/é 0.parquet": parquet(range(100, 108))})
    assert [copy.stored_sample(0), copy.stored_sample(7)] == [{"id": 0}, {"id": 7}]
    assert [n for batch in StreamingDataLoader(dataset, 4, num_workers=2) for n in batch["id"]] == list(range(24))


@pytest.mark.parametrize("name", ["data/é 0.parquet", "data/é 9.parquet"])
def test_a_resume_is_held_to_the_files_that_the_run_began_with(hub, name):
    def loader(location, state=None):
        made = StreamingDataLoader(StreamingDataset(location, columns=["id"]), 4, shuffle=True)
        if state:
            made.load_state_dict(state)
        return made

    batches = iter(first := loader(REPOSITORY))
    next(batches)
    state, rest = first.state_dict(), [batch["id"].tolist() for batch in batches]
    assert TOKEN not in repr(state)
    hub.push({"README.md": b"Better words."})
    assert [batch["id"].tolist() for batch in loader(REPOSITORY, state)] == rest
    hub.push({name: parquet(range(7, -1, -1))})
    with pytest.raises(HeadraceError, match=f"write @{hub.first} after"):
        loader(REPOSITORY, state)
    assert [batch["id"].tolist() for batch in loader(f"{REPOSITORY}@{hub.first}", state)] == rest


def test_the_token_goes_to_the_hub_alone(hub, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "headrace")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(HeadraceError, match="access is denied.*hf auth login"):
        StreamingDataset(REPOSITORY)
    for wrong in ("hf_secret_wrong", f"{TOKEN}\n"):
        with pytest.raises(HeadraceError) as caught:
            StreamingDataset(REPOSITORY, storage_options={"token": wrong})
        assert "secret" not in str(caught.getrepr(style="native").reprcrash) + repr(caught.value.__context__)
    assert ids_in(REPOSITORY, storage_options={"token": TOKEN}) == list(range(24))
    (hub.blobs / "token").write_text(TOKEN)
    assert ids_in(REPOSITORY) == list(range(24))
    assert hub.downloads
    assert not any("Authorization" in headers for headers in hub.downloads)
    assert not re.search("secret|Signature", caplog.text)


def test_an_address_is_asked_for_once_and_again_when_it_has_expired(hub):
    store = open_store(f"{REPOSITORY}/data")
    assert [store.read("é 0.parquet", 0, n) for n in (1, 4)] == [b"P", b"PAR1"]
    assert sum("/resolve/" in path for path in hub.requests) == 1
    hub.signature = "second"
    assert store.read("é 0.parquet", 1, 3) == b"AR"


def test_an_epoch_asks_the_hub_a_few_times_for_each_file_however_many_ranges_it_reads(hub):
    hub.push({f"many/{n:02}.parquet": parquet(range(80 * n, 80 * n + 80)) for n in range(12)})
    dataset = StreamingDataset(f"{REPOSITORY}/many/{{00..11}}.parquet", columns=["id"])
    ids = [n for batch in StreamingDataLoader(dataset, 16, shuffle=True) for n in batch["id"].tolist()]
    assert sorted(ids) == list(range(960))
    assert len(hub.downloads) > 240
    assert sum("/resolve/" in path for path in hub.requests) == 12
    assert sum(path.startswith("/api/") for path in hub.requests) == 1 + 6  # The commit, and pages of two files.


def test_ranges_of_a_small_plain_file_come_from_one_download(hub):
    hub.push({"a.jsonl": b"0123456789"})
    store = open_store(REPOSITORY)
    version = store.stat("a.jsonl").version
    assert b"".join(store.read("a.jsonl", at, at + 1, version=version) for at in range(10)) == b"0123456789"
    assert sum("resolve" in path for path in hub.requests) == 3


@pytest.mark.parametrize("has_opened", [False, True])
def test_a_rate_limit_is_waited_for_as_the_hub_says(hub, has_opened):
    store = open_store(f"{REPOSITORY}/data")
    assert not has_opened or store.stat("é 0.parquet")
    hub.limited_until, before = time.monotonic() + 1, len(hub.requests)
    assert store.read("é 0.parquet", 0, 4) == b"PAR1"
    assert len(hub.requests) - before == 3 - has_opened


@pytest.mark.parametrize("in_a_trainer", [False, True])
@pytest.mark.parametrize("pushed", ["README.md", "data/é 0.parquet"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_ranks_that_found_other_files_on_a_branch_stop(hub, in_a_trainer, pushed):
    def run():
        dataset = datasets[int(os.environ["RANK"])]
        try:
            if in_a_trainer:
                trainer = quiet_trainer(max_steps=1, devices=2, strategy="ddp")
                return trainer.fit(Recorder(), StreamingDataModule(dataset, batch_size=2, num_workers=0))
            join_group()
            list(StreamingDataLoader(dataset, 2))
        except HeadraceError as error:
            return str(error)
        finally:
            torch.distributed.barrier()

    datasets = [StreamingDataset(REPOSITORY, columns=["id"])]
    hub.push({pushed: parquet(range(7, -1, -1))})
    datasets.append(StreamingDataset(REPOSITORY, columns=["id"]))
    errors = [each for each in on_ranks(2, run) if each]
    assert bool(errors) == (pushed != "README.md")
    assert all("was pushed to while the job started" in each for each in errors)


def test_a_busy_hub_is_waited_for(hub):
    hub.busy = 2
    assert len(StreamingDataset(REPOSITORY)) == 24


@pytest.mark.parametrize(
    ("location", "message"),
    [
        (f"{REPOSITORY}@v9", "no such repository or revision"),
        (f"{REPOSITORY}/nowhere", "There is no dataset at"),
        ("hf://datasets/mill/other", "Check the repository's name"),
        ("hf://mill/weirs", "must read hf://datasets/OWNER/NAME"),
    ],
)
def test_wrong_locations(hub, location, message):
    with pytest.raises(HeadraceError, match=message):
        StreamingDataset(location)


def test_the_hub_is_read_only(hub):
    with pytest.raises(HeadraceError, match="read-only"):
        open_store(REPOSITORY).write("x", b"")


def test_json_lines_are_read_and_optimized_straight_from_the_hub(hub, tmp_path):
    hub.push({f"raw/{n}.jsonl": b'{"id": %d}\n' % n for n in range(3)})
    assert ids_in(f"{REPOSITORY}/raw") == [0, 1, 2]
    assert main(["optimize", f"{REPOSITORY}/raw", str(tmp_path / "out"), "--num-workers", "0"]) == 0
    assert ids_in(tmp_path / "out") == [0, 1, 2]
