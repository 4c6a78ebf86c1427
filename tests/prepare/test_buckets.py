import os
import time
from pathlib import Path

import pytest

import headrace
from headrace import HeadraceError, list_files, merge_datasets, optimize
from headrace.prepare.stages import transfers
from headrace.system.scratch import Scratch
from tests.prepare.support import FORK, contents, read_all, strays
from tests.storage.waiting import wait_until

FILES = {"cats/a b.txt": b"one", "cats/young/é.txt": b"", "dogs/z.TXT": b"three", "top.txt": b"four"}


def fill(folder, files):
    store = folder.store()
    for name, content in files.items():
        store.write(f"in/{name}", content)
    return list_files(f"{folder.url}/in", storage_options=folder.storage_options)


def test_from_a_bucket_to_a_bucket(bucket_folder, scratch):
    def fn(item):
        path, label = item
        return {"name": path.as_posix().partition(f"/{bucket_folder.name}/in/")[2], "content": path, "label": label}

    url, options = f"{bucket_folder.url}/out", bucket_folder.storage_options
    inputs = [(file, 7) for file in fill(bucket_folder, FILES)]
    for mode in (None, "append"):
        optimize(fn, inputs, url, num_workers=2, mode=mode, storage_options=options)
    expected = [{"name": name, "content": content, "label": 7} for name, content in FILES.items()]
    assert (read_all(url, options), strays(url, options)) == (expected * 2, [])
    merge_datasets([url], f"{url}2", storage_options=options)
    optimize(str, [1], url, mode="overwrite", num_workers=0, storage_options=options)
    assert (read_all(url, options), strays(url, options)) == (["1"], [])
    assert read_all(f"{url}2", options) == expected * 2
    assert {name: bucket_folder.store().read(f"in/{name}") for name in FILES} == FILES
    assert list(scratch.iterdir()) == []


@pytest.mark.s3
def test_remote_inputs_are_fetched_ahead_in_bounded_space(s3_folder, scratch, out, monkeypatch):
    def copies():
        return {name for _, _, names in os.walk(scratch) for name in names}

    def fn(path):
        if path.name != "19":
            wait_until(lambda: f"{int(path.name) + 1:02}" in copies(), 20)
        return len(copies())

    monkeypatch.setattr(transfers, "AHEAD_BYTES", 3000)
    optimize(fn, fill(s3_folder, {f"{number:02}": bytes(1000) for number in range(20)}), out, num_workers=1)
    assert len(read_all(out)) == 20
    assert max(read_all(out)) <= 4


@pytest.mark.s3
def test_an_input_that_was_replaced_is_an_error_even_when_skipping(s3_folder, out):
    files = fill(s3_folder, FILES)
    s3_folder.store().write("in/top.txt", b"five")
    with pytest.raises(HeadraceError, match=r"top.txt was replaced"):
        optimize(Path.read_bytes, files, out, num_workers=0, on_error="skip")


def test_chunks_go_up_while_fn_works_and_a_failed_upload_is_retried(bucket_folder, behind_proxy):
    folder, proxy = behind_proxy(bucket_folder)
    options = folder.storage_options | {"retry_seconds": 0.5}
    faults = []

    def is_upload(request):
        return request.method in ("PUT", "POST") and int(request.headers.get("Content-Length", 0)) > 5000

    def fn(number):
        yield from [bytes(6000)] * 3
        wait_until(lambda: any(file.name.endswith(".chunk") for file in bucket_folder.store().list()), 20)

    proxy.choose = lambda request: "503" if is_upload(request) else None
    with pytest.raises(HeadraceError, match=r"\.chunk"):
        optimize(bytes, [6000], folder.url, num_workers=1, on_error="skip", storage_options=options)
    assert list(bucket_folder.store().list()) == []
    proxy.choose = lambda request: faults.append(request) or "503" if is_upload(request) and not faults else None
    optimize(fn, [0], folder.url, chunk_size=1, num_workers=1, storage_options=folder.storage_options)
    assert len(faults) == 1
    assert read_all(folder.url, options) == [bytes(6000)] * 3


def test_map_uploads_what_fn_writes(bucket_folder, scratch):
    def fn(path, output_dir):
        (output_dir / "sub").mkdir()
        (output_dir / "sub" / path.name).write_bytes(path.read_bytes().upper())
        assert path.name != "z.TXT"

    files, options = fill(bucket_folder, FILES), bucket_folder.storage_options
    with pytest.warns(match="1 failed"):
        headrace.map(fn, files, f"{bucket_folder.url}/out", num_workers=2, on_error="skip", storage_options=options)
    store = bucket_folder.store()
    written = {file.name: store.read(file.name) for file in store.list() if file.name.startswith("out/sub")}
    assert written == {"out/sub/a b.txt": b"ONE", "out/sub/é.txt": b"", "out/sub/top.txt": b"FOUR"}
    assert list(scratch.iterdir()) == []
    with pytest.raises(HeadraceError, match="is an input"):
        headrace.map(fn, files, bucket_folder.url, storage_options=options)


def test_scratch_space_of_a_killed_process_is_swept_but_a_live_ones_is_not(scratch):
    def hold():
        (Scratch().path / "copy").write_text("x")
        time.sleep(3600)

    holder = FORK.Process(target=hold)
    holder.start()
    wait_until(lambda: contents(scratch))
    Scratch().close()
    assert len(contents(scratch)) == 1
    holder.kill()
    holder.join()
    Scratch().close()
    assert list(scratch.iterdir()) == []
