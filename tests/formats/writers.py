"""Small datasets. LitData, pyarrow, webdataset and NumPy write their own formats; two others are written by hand."""

import gzip
import hashlib
import io
import json
import struct
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import webdataset
import zstandard
from litdata.streaming.item_loader import TokensLoader as LitTokens
from litdata.streaming.writer import BinaryWriter
from PIL import Image


def picture(seed, size=(6, 4), mode="RGB"):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return Image.fromarray(pixels).convert(mode)


def image_file(image, kind):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def documents(count, dtype="int32", seed=0, shortest=1):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 30_000, rng.integers(shortest, 40)).astype(dtype) for _ in range(count)]


def litdata(folder, samples, *, tokens=False, **options):
    folder.mkdir(exist_ok=True)
    writer = BinaryWriter(str(folder), item_loader=LitTokens() if tokens else None, **options)
    for number, sample in enumerate(samples):
        writer.add_item(number, sample)
    writer.done()
    writer.merge()
    return folder


def parquet(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), path, **options)
    return path


def tar(path, samples, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file, webdataset.TarWriter(file, mtime=0, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return path


def megatron(prefix, documents_of_sequences, code=4):
    prefix.parent.mkdir(parents=True, exist_ok=True)
    sequences = [sequence for document in documents_of_sequences for sequence in document]
    firsts = list(accumulate(map(len, documents_of_sequences), initial=0))
    starts = list(accumulate((each.nbytes for each in sequences), initial=0))[:-1]
    head = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(sequences), len(firsts))
    tables = struct.pack(f"<{len(sequences)}i{len(starts) + len(firsts)}q", *map(len, sequences), *starts, *firsts)
    prefix.with_name(f"{prefix.name}.idx").write_bytes(head + tables)
    prefix.with_name(f"{prefix.name}.bin").write_bytes(b"".join(each.tobytes() for each in sequences))
    return prefix


def llmc(path, tokens):
    path.parent.mkdir(parents=True, exist_ok=True)
    magic = (20240520, 1) if tokens.itemsize == 2 else (20240801, 7)
    path.write_bytes(struct.pack("<3i", *magic, len(tokens)).ljust(1024, b"\0") + tokens.tobytes())
    return path


MDS_COLUMNS = {"id": "int", "text": "str", "vector": "ndarray:int16"}


def mds_samples(count):
    return [{"id": n, "text": f"weir {n} ✓", "vector": np.arange(n % 5 + 1, dtype="int16")} for n in range(count)]


def mds(folder, samples, per_shard=5, compression=None, hashed=False):
    """Of `MDS_COLUMNS`. Where Mosaic's writer is installed, a test checks that its loader agrees with this one."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"column_names": list(MDS_COLUMNS), "column_encodings": list(MDS_COLUMNS.values())}
    settings |= {"column_sizes": [8, None, None], "compression": compression, "format": "mds", "version": 2}
    settings |= {"hashes": ["sha1"] * hashed, "size_limit": None}

    def listed(name, data):
        return {
            "basename": name,
            "bytes": len(data),
            "hashes": {"sha1": hashlib.sha1(data).hexdigest()} if hashed else {},
        }

    shards = []
    for start in range(0, len(samples), per_shard):
        records = []
        for sample in samples[start : start + per_shard]:
            text, vector = sample["text"].encode(), bytes([4, len(sample["vector"])]) + sample["vector"].tobytes()
            records.append(struct.pack("<IIq", len(text), len(vector), sample["id"]) + text + vector)
        note = json.dumps(settings).encode()
        offsets = accumulate(map(len, records), initial=4 * len(records) + 8 + len(note))
        data = struct.pack(f"<{len(records) + 2}I", len(records), *offsets) + note + b"".join(records)
        name = f"shard.{len(shards):05}.mds"
        shards.append({**settings, "samples": len(records), "raw_data": listed(name, data), "zip_data": None})
        if compression:
            name, data = f"{name}.{compression}", (gzip if compression == "gz" else zstandard).compress(data)
            shards[-1]["zip_data"] = listed(name, data)
        (folder / name).write_bytes(data)
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": shards}))
    return folder


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index)
    (folder / "index.json").write_text(json.dumps(index))
