"""Tables, archives and pictures that the real tools wrote have the same values by every route."""

import datetime
import io
import math
import tarfile
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from headrace import StreamingDataset
from headrace.cli import main
from tests.formats import writers
from tests.formats.routes import by_every_route, command
from tests.samples import assert_same

UNITS = ("s", "ms", "us", "ns")
MOMENTS = st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2200, 1, 1))
LEAVES = {
    **{
        pa.from_numpy_dtype(name): st.integers(int(np.iinfo(name).min), int(np.iinfo(name).max))
        for name in [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    },
    pa.bool_(): st.booleans(),
    pa.float32(): st.floats(width=32),
    pa.float64(): st.floats(),
    **dict.fromkeys([pa.string(), pa.large_string()], st.text(max_size=4)),
    **dict.fromkeys([pa.binary(), pa.large_binary()], st.binary(max_size=4)),
    pa.binary(2): st.binary(min_size=2, max_size=2),
    pa.date32(): st.dates(),
    **{pa.timestamp(unit, zone): MOMENTS for unit in UNITS for zone in (None, "Asia/Tokyo")},
    **{pa.duration(unit): st.integers(-(10**9), 10**9) for unit in UNITS},
    pa.time32("ms"): st.integers(0, 86_399_999),
    pa.time64("us"): st.times(),
    pa.decimal128(12, 3): st.integers(-(10**11), 10**11).map(lambda n: Decimal(n).scaleb(-3)),
    pa.decimal256(50, 0): st.integers(-(10**49), 10**49).map(Decimal),
    pa.null(): st.none(),
}
TYPES = st.recursive(
    st.sampled_from(list(LEAVES)),
    lambda inner: st.one_of(
        inner.map(pa.list_),
        inner.map(pa.large_list),
        inner.map(lambda kind: pa.list_(kind, 2)),
        inner.map(lambda kind: pa.map_(pa.string(), kind)),
        st.tuples(inner, inner).map(lambda kinds: pa.struct(zip("ab", kinds, strict=True))),
    ),
    max_leaves=3,
)


def values_of(kind, nulls):
    if kind in LEAVES:
        found = LEAVES[kind]
    elif pa.types.is_struct(kind):
        found = st.fixed_dictionaries({field.name: values_of(field.type, nulls) for field in kind})
    elif pa.types.is_map(kind):
        found = st.lists(st.tuples(st.text(max_size=2), values_of(kind.item_type, nulls)), max_size=2)
    else:
        size = getattr(kind, "list_size", None)
        found = st.lists(values_of(kind.value_type, nulls), min_size=size or 0, max_size=size or 3)
    return st.one_of(found, found, st.none()) if nulls and "fixed_size_list" not in str(kind) else found


@st.composite
def tables(draw):
    rows, columns = draw(st.integers(1, 5)), {}
    for number in range(draw(st.integers(4, 8))):
        kind = draw(TYPES)
        values = draw(st.lists(values_of(kind, draw(st.booleans())), min_size=rows, max_size=rows))
        columns[f"c{number}"] = pa.array(values, kind)
    return pa.table(columns)


def meaning(value):
    """Plain values, whatever type holds them. A null is None, also where it is NaN, NaT or masked."""
    if isinstance(value, dict):
        masks = {key: value.get(f"{key}_mask", True) for key in value if not key.endswith("_mask")}
        fields = {key: meaning(value[key]) if present else None for key, present in masks.items()}
        return None if all(each is None for each in fields.values()) else fields
    if isinstance(value, list | tuple | np.ndarray):
        return [meaning(each) for each in value]
    if hasattr(value, "to_numpy"):  # pyarrow gives nanoseconds as pandas' scalars.
        value = value.to_numpy()
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.timezone.utc).replace(tzinfo=None)
    if isinstance(value, datetime.date | datetime.timedelta):
        value = np.datetime64(value) if isinstance(value, datetime.date) else np.timedelta64(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return None if np.isnat(value) else value
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and math.isnan(value):
        return None
    return str(value) if isinstance(value, Decimal | uuid.UUID) else value


def assert_every_route_agrees_with_pyarrow(path, scratch):
    wanted = meaning(pq.read_table(path).to_pylist())
    for route, dataset in by_every_route(path, scratch).items():
        assert meaning(list(dataset)) == wanted, route


@settings(max_examples=15)
@given(table=tables(), group=st.integers(1, 5), statistics=st.booleans())
def test_tables_from_pyarrow(tmp_path_factory, table, group, statistics):
    folder = tmp_path_factory.mktemp("table")
    path = writers.parquet(folder / "in" / "a.parquet", table, row_group_size=group, write_statistics=statistics)
    assert_every_route_agrees_with_pyarrow(path, folder)


def test_a_table_from_pandas(tmp_path):
    pandas = pytest.importorskip("pandas")
    columns = {
        "nan": [0.5, math.nan, 2],
        "half": np.array([1, 2, 3], "float16"),
        "count": pandas.array([1, None, 2**60 + 1], "Int64"),
        "flag": pandas.array([True, None, False], "boolean"),
        "kind": pandas.Categorical(["a", None, "b"]),
        "level": pandas.Categorical([3, 5, 3]),
        "text": ["水車", None, ""],
        "when": pandas.to_datetime(["2024-02-29 01:02:03.000000004", None, "1969-01-01"], format="ISO8601", utc=True),
        "took": pandas.to_timedelta([1_500_000_000, None, -1]),
        "vector": [np.ones(2, "float32"), None, np.zeros(2, "float32")],
    }
    (tmp_path / "in").mkdir()
    pandas.DataFrame(columns, pandas.Index(["x", "y", "z"], name="key")).to_parquet(tmp_path / "in" / "a.parquet")
    assert_every_route_agrees_with_pyarrow(tmp_path / "in", tmp_path)


def test_a_table_from_polars(tmp_path):
    polars = pytest.importorskip("polars")
    columns = [
        polars.Series("small", [1, None, 255], polars.UInt8),
        polars.Series("kind", ["a", None, "b"], polars.Categorical),
        polars.Series("choice", ["x", "y", None], polars.Enum(["x", "y"])),
        polars.Series("grid", np.arange(12, dtype="float32").reshape(3, 2, 2)),
        polars.Series("words", [["a", None], [], None]),
        polars.Series("ids", [[1], [], [2, 3]], polars.List(polars.Int16)),
        polars.Series("point", [{"x": 1, "y": "a"}, None, {"x": None, "y": "b"}]),
        polars.Series("price", [Decimal("1.50"), None, Decimal("0.00")], polars.Decimal(9, 2)),
        polars.Series("day", [datetime.date(1, 1, 1), None, datetime.date(9999, 12, 31)]),
        polars.Series("clock", [datetime.time(1, 2, 3), None, datetime.time(0)]),
        polars.Series("raw", [b"\0", b"", None]),
    ]
    (tmp_path / "in").mkdir()
    polars.DataFrame(columns).write_parquet(tmp_path / "in" / "a.parquet")
    assert_every_route_agrees_with_pyarrow(tmp_path / "in", tmp_path)


def picture_file(seed, mode, kind, orientation=1):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"exif": exif.tobytes()} if orientation != 1 else {}
    writers.picture(seed, mode=mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def as_seen(image):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image)


def test_a_table_from_the_datasets_library(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "grid": datasets.Array2D((2, 2), "float32"),
        "boxes": [{"corner": [datasets.Value("int16")], "name": datasets.Value("string")}],
    }
    files = [picture_file(0, "RGB", "JPEG"), picture_file(1, "L", "JPEG", 6), picture_file(2, "P", "GIF")]
    columns = {
        "image": [{"bytes": file, "path": None} for file in files],
        "label": [0, 1, 1],
        "grid": np.arange(12).reshape(3, 2, 2).tolist(),
        "boxes": [[], [{"corner": [1, 2], "name": "a"}], [{"corner": [], "name": None}]],
    }
    made = datasets.Dataset.from_dict(columns, datasets.Features(features))
    made.to_parquet(tmp_path / "in" / "a.parquet")
    for route, dataset in by_every_route(tmp_path / "in", tmp_path).items():
        for got, wanted in zip(dataset, made, strict=True):
            assert_same(got.pop("image"), wanted.pop("image"))
            assert (got["grid"].dtype, got["grid"].shape) == ("float32", (2, 2)), route
            assert meaning(got) == meaning(wanted), route
    assert files[0] in b"".join(path.read_bytes() for path in (tmp_path / "headrace optimize").glob("*.chunk"))
    assert datasets.Features.from_arrow_schema(pq.read_table(tmp_path / "export").schema) == made.features


PICTURES = st.one_of(
    st.tuples(st.sampled_from(["RGB", "L", "CMYK"]), st.just("JPEG"), st.integers(1, 8)),
    st.tuples(st.sampled_from(["RGB", "RGBA", "L", "LA", "P", "1"]), st.just("PNG"), st.integers(1, 8)),
    st.tuples(st.sampled_from(["RGB", "RGBA"]), st.just("WEBP"), st.integers(1, 8)),
    st.tuples(st.sampled_from(["RGB", "L", "CMYK"]), st.just("TIFF"), st.integers(1, 8)),
    st.tuples(st.sampled_from(["RGB", "L", "P"]), st.sampled_from(["BMP", "GIF"]), st.just(1)),
)


@settings(max_examples=6)
@given(
    keys=st.lists(
        st.text("abé水 -/", min_size=1, max_size=120).map("k{}k".format), min_size=1, max_size=4, unique=True
    ),
    kind=st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    codec=st.sampled_from(["", "gz", "bz2", "xz"]),
    data=st.data(),
)
def test_archives_from_tarfile(tmp_path_factory, keys, kind, codec, data):
    folder, samples = tmp_path_factory.mktemp("tar"), []
    with tarfile.open(folder / "a.tar", f"w:{codec}", format=kind) as archive:
        for number, key in enumerate(keys):
            file, text, raw = picture_file(number, *data.draw(PICTURES)), data.draw(st.text()), data.draw(st.binary())
            samples.append({"__key__": key, "cls": number, "jpg": as_seen(file), "txt": text, "raw": raw})
            for name, content in {"cls": b"%d" % number, "jpg": file, "txt": text.encode(), "raw": raw}.items():
                member = tarfile.TarInfo(f"{key}.{name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    scratch = tmp_path_factory.mktemp("out")
    for dataset in by_every_route(folder, scratch, but=["headrace optimize"]).values():
        assert_same([each | {"jpg": as_seen(each["jpg"])} for each in dataset], samples)


@settings(max_examples=3)
@given(pictures=st.lists(PICTURES, min_size=12, max_size=12))
def test_pictures_from_pillow(tmp_path_factory, pictures):
    folder = tmp_path_factory.mktemp("pictures")
    files = [
        picture_file(number, *each) for number, each in enumerate([*pictures, ("L", "JPEG", 6), ("CMYK", "JPEG", 8)])
    ]
    for number, file in enumerate(files):
        (folder / "in" / f"{number:02}").mkdir(parents=True)
        (folder / "in" / f"{number:02}" / "a.png").write_bytes(file)
    for name, flags in {"rgb": [], "kept": ["--keep-mode"]}.items():
        stored = command("optimize", folder / "in", folder / name, *flags)
        for dataset in by_every_route(stored, folder / f"{name}-out", but=["headrace optimize"]).values():
            for sample in dataset:
                wanted = as_seen(files[sample["label"]])
                assert_same(as_seen(sample["image"]), wanted if flags else wanted.convert("RGB"))


@pytest.mark.parametrize(
    ("dtype", "kind", "top"),
    [("uint16", "PNG", 200), ("uint16", "PNG", 4095), ("float32", "TIFF", 1), ("int32", "TIFF", 100_000)],
)
def test_values_that_rgb_would_lose(tmp_path, capsys, dtype, kind, top):
    values = np.linspace(0, top, 12).reshape(3, 4).astype(dtype)
    (tmp_path / "in" / "depth").mkdir(parents=True)
    Image.fromarray(values).save(tmp_path / "in" / "depth" / f"a.{kind}")
    assert main(["optimize", str(tmp_path / "in"), str(tmp_path / "refused"), "--num-workers", "0"]) == 1
    assert "would be lost in 8-bit RGB. `headrace optimize --keep-mode`" in capsys.readouterr().err
    [sample] = StreamingDataset(command("optimize", tmp_path / "in", tmp_path / "out", "--keep-mode"))
    assert np.asarray(sample["image"]).tolist() == values.tolist()
