"""A join by row must notice ids in another order, whatever the formats of the two sides."""

import json

import pytest
from pyarrow import Table, parquet

from headrace import HeadraceError, StreamingDataset
from tests.samples import write

IDS = {"numbers": int, "texts": "id {}".format, "long URLs": lambda number: f"https://host/{'x' * 80}/{number}"}
FORMATS = ("native", "parquet", "jsonl")


def stored(rows, kind, path):
    if kind == "arrays":
        return {name: [row[name] for row in rows] for name in rows[0]}
    if kind == "native":
        return StreamingDataset(write(path, rows))
    path = path.with_suffix(f".{kind}")
    if kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        parquet.write_table(Table.from_pylist(rows), path)
    return StreamingDataset(path)


@pytest.mark.parametrize("id_of", IDS.values(), ids=IDS)
@pytest.mark.parametrize("side", [*FORMATS, "arrays"])
@pytest.mark.parametrize("main", FORMATS)
def test_predictions_of_two_ranks_put_end_to_end(main, side, id_of, tmp_path):
    dataset = stored([{"id": id_of(number), "text": f"old {number}"} for number in range(200)], main, tmp_path / "a")
    scores = [{"id": id_of(number), "text": f"new {number}", "score": number} for number in range(200)]
    by_rank = stored(scores[::2] + scores[1::2], side, tmp_path / "b")
    with pytest.raises(HeadraceError, match="Pass on='id'"):
        dataset.join(by_rank)
    assert list(dataset.join(by_rank, on="id")) == scores
    assert list(dataset.join(stored(scores, side, tmp_path / "c"))) == scores
