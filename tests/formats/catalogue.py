"""A tiny dataset in every layout: how to write it into a folder, and the item loader to read it with."""

import numpy as np
import torch

from headrace import TokensLoader
from tests.formats import writers

RECORDS = [
    {"n": n, "grid": np.eye(2), "t": torch.ones(2, 2), "json": [{"a": n}], "image": writers.picture(n, (2, 2))}
    for n in range(6)
]
ROWS = [{"n": n, "text": "weir" * n, "ids": list(range(n + 3))} for n in range(6)]
TOKENS = writers.documents(6, "uint16")
MEMBERS = [{"__key__": f"é{n}", "cls": n, "npy": np.eye(2)} for n in range(2)]
BLOCKS, MARKED = TokensLoader(4), TokensLoader(4, boundaries=True)


def lit(samples, **options):
    return lambda folder: writers.litdata(folder, samples, chunk_size=options.get("tokens", 0) * 60 + 4, **options)


FORMATS = {
    "litdata": (lit(RECORDS), None),
    "litdata framed": (lit(RECORDS, compression="zstd", compression_batch_size=2), None),
    "litdata whole": (lit(RECORDS, compression="zstd", compression_level="chunk"), None),
    "litdata by sample": (lit(RECORDS, compression="zstd", compression_level="sample"), None),
    "litdata arrow": (lit(ROWS), None),
    "litdata tokens": (lit(TOKENS, tokens=True), MARKED),
    "mds": (lambda folder: writers.mds(folder, writers.mds_samples(8)), None),
    "mds large": (lambda folder: writers.mds(folder, [writers.mds_samples(1)[0] | {"text": "x" * 40_000}] * 2), None),
    "mds zstd": (lambda folder: writers.mds(folder, writers.mds_samples(8), compression="zstd"), None),
    "parquet": (lambda folder: writers.parquet(folder / "a.parquet", ROWS, row_group_size=4), None),
    "parquet tokens": (lambda folder: writers.parquet(folder / "a.parquet", ROWS), MARKED),
    "megatron": (lambda folder: writers.megatron(folder / "a", [TOKENS[:2], TOKENS[2:]], code=8), None),
    "megatron blocks": (lambda folder: writers.megatron(folder / "a", [TOKENS[:2], TOKENS[2:]], code=8), MARKED),
    "llm.c": (lambda folder: writers.llmc(folder / "a.bin", np.concatenate(TOKENS)), BLOCKS),
    "npy": (lambda folder: np.save(folder / "a.npy", np.concatenate(TOKENS)), BLOCKS),
    "tar": (lambda folder: writers.tar(folder / "a.tar", MEMBERS), None),
    "tar.gz": (lambda folder: writers.tar(folder / "a.tar.gz", MEMBERS, compress=True), None),
}
