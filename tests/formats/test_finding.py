"""Which files a location stands for, in place and for `headrace optimize`."""

import re

import pyarrow.parquet as pq
import pytest

from headrace import HeadraceError, StreamingDataset, list_files
from headrace.cli import main
from tests.formats import writers
from tests.formats.routes import command


def tables(folder, *names):
    for name in names:
        writers.parquet(folder / name, [{"name": name}])
    return folder


def files(folder, *names, content=b'{"name": "x"}\n'):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def names_at(tmp_path_factory):
    """The files that are read, which are the same in place and through the command."""

    def read(location):
        names = [row["name"] for row in StreamingDataset(location)]
        stored = command("optimize", location, tmp_path_factory.mktemp("out") / "out")
        assert [row["name"] for row in StreamingDataset(stored)] == names
        return names

    return read


@pytest.fixture
def refusal(tmp_path_factory, capsys):
    """The message that every route stops with."""

    def read(location):
        with pytest.raises(HeadraceError) as caught:
            StreamingDataset(location)
        for name in ("optimize", "convert"):
            assert main([name, str(location), str(tmp_path_factory.mktemp("out") / "out")]) == 1
            assert str(caught.value) in capsys.readouterr().err
        return str(caught.value)

    return read


def test_a_folder_gives_the_rows_that_pyarrow_reads_in_its_order(tmp_path, names_at):
    wanted = ["000000_0", "a.parquet", "b.parquet.gzip", "linked/c.parquet", "part-0.c000", "part.10", "part.2"]
    leftovers = ["_temporary/0/task/a.parquet", "_metadata", ".a.parquet.crc", "sub/_old.parquet"]
    folder = tables(tmp_path / "in", *wanted, *leftovers)
    (folder / "linked").rename(tmp_path / "elsewhere")
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    (folder / "_SUCCESS").touch()
    assert names_at(folder) == pq.read_table(folder)["name"].to_pylist() == wanted
    assert names_at(folder / "_temporary" / "**") == names_at(folder / "**" / "_temp*" / "**") == leftovers[:1]


def test_files_without_suffixes(tmp_path, names_at):
    folder = tables(files(tmp_path, "notes"), "000000_0", "000001_0")
    assert names_at(folder) == ["000000_0", "000001_0"]
    assert names_at(folder / "000001_0") == ["000001_0"]


def test_sparks_leftovers_beside_json_lines(tmp_path):
    folder = files(tmp_path / "in", "part-0.json", "_temporary/0/part-0.json")
    assert len(StreamingDataset(command("optimize", folder, tmp_path / "out"))) == 1


def test_a_link_to_nothing_is_no_gap(tmp_path):
    (tables(tmp_path, "a.parquet") / "b.parquet").symlink_to("gone")
    with pytest.raises(HeadraceError, match="b.parquet does not exist"):
        StreamingDataset(tmp_path)


def test_a_pattern_may_match_folders(tmp_path, names_at):
    names = [f"date=2026-{day}/0.parquet" for day in ("01-01", "01-02", "02-01")]
    assert names_at(tables(tmp_path, *names) / "date=2026-01-*") == names[:2]


def test_brackets_in_a_folders_name(tmp_path, names_at):
    tables(tmp_path, "[v2]/a/0.parquet", "[v2]/a/1.parquet", "v/a/0.parquet", "x/[old]/0.parquet")
    assert names_at(tmp_path / "[v2]" / "a" / "*.parquet") == ["[v2]/a/0.parquet", "[v2]/a/1.parquet"]
    assert names_at(tmp_path / "[v2]" / "a" / "[1-9].parquet") == ["[v2]/a/1.parquet"]
    assert names_at(tmp_path / "*" / "[old]" / "*") == ["x/[old]/0.parquet"]
    assert names_at(tmp_path / "[uv]" / "a" / "*") == ["v/a/0.parquet"]


@pytest.mark.s3
def test_brackets_in_a_bucket(tmp_path, s3_folder):
    url = s3_folder.upload(tables(tmp_path, "[v2]/0.parquet", "v/0.parquet")).url
    wanted = {"[v2]": "[v2]", "[v2]/*.parquet": "[v2]", "[v2]/0.parquet": "[v2]", "[uv]/*": "v"}
    for end, folder in wanted.items():
        dataset = StreamingDataset(f"{url}/{end}", storage_options=s3_folder.storage_options)
        assert list(dataset) == [{"name": f"{folder}/0.parquet"}]


@pytest.mark.parametrize("mark", ["metadata/00001-a.metadata.json", "_delta_log/0.json", ".hoodie/hoodie.properties"])
def test_tables_with_superseded_files(tmp_path, refusal, names_at, mark):
    message = refusal(tables(files(tmp_path, mark), "data/new.parquet", "data/old.parquet"))
    assert "may hold deleted and replaced rows" in message
    assert names_at(re.search(r"open (\S+)\.$", message)[1]) == ["data/new.parquet", "data/old.parquet"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["zarr.json", "c/0/0"], "a Zarr store"),
        ([".zarray", "0.0"], "a Zarr store"),
        (["state.json", "dataset_info.json", "data-00000-of-00001.arrow"], "save_to_disk"),
        (["dataset_dict.json", "train/state.json"], "save_to_disk"),
    ],
)
def test_other_tools_folders(tmp_path, refusal, names, message):
    assert message in refusal(files(tmp_path, *names))


@pytest.mark.parametrize("location", ["a.tar::b.tar", "s3://bucket/a.tar::s3://bucket/b.tar"])
def test_locations_joined_as_for_webdataset(refusal, location):
    assert "List the shards in braces" in refusal(location)


@pytest.mark.parametrize(
    "splits",
    [
        {
            "train": ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"],
            "test": ["data/test-0.parquet"],
        },
        {"train": ["train/0.parquet"], "validation": ["dev/0.parquet"]},
        {"train": ["en/Training/0.parquet", "fr/Training/0.parquet"], "validation": ["en/val/0.parquet"]},
        {"train": ["latest_train.parquet"], "test": ["latest_eval.parquet"], "validation": ["latest_val.parquet"]},
        {"train": ["split=train/0.parquet"], "test": ["split=test/0.parquet"]},
        {"train": ["eval_set/train0.parquet"], "validation": ["eval_set/valid0.parquet"]},
    ],
)
def test_splits_do_not_become_one_dataset(tmp_path, refusal, names_at, splits):
    names = sorted(name for each in splits.values() for name in each)
    message = refusal(tables(tmp_path, *names))
    assert {split: names_at(pattern) for split, pattern in re.findall(r"(\w+): (/[^;)]+)", message)} == splits
    assert names_at(message.rpartition(" ")[2]) == names
    assert len(list_files(tmp_path)) == len(names)
    assert main(["info", str(tmp_path)]) == main(["verify", str(tmp_path)]) == 0


@pytest.mark.parametrize(
    "names", [["constraints.parquet", "latest.parquet"], ["train/a.parquet", "train/dev-tools.parquet"]]
)
def test_names_that_are_no_splits(tmp_path, names_at, names):
    assert names_at(tables(tmp_path, *names)) == names


def test_splits_of_other_kinds(tmp_path, capsys):
    picture = writers.image_file(writers.picture(0), "PNG")
    files(tmp_path / "rows", "train.jsonl", "test.jsonl")
    files(tmp_path / "pictures", "train/cat/0.png", "val/cat/0.png", "extra/cat/0.png", content=picture)
    for name in ("rows", "pictures"):
        assert main(["optimize", str(tmp_path / name), str(tmp_path / "refused")]) == 1
        assert "holds several splits" in capsys.readouterr().err
    classes = files(tmp_path / "classes", "train/test_1.png", "bus/val_1.png", content=picture)
    assert len(StreamingDataset(command("optimize", classes, tmp_path / "out"))) == 2
    for split in ("train", "val"):
        writers.mds(tmp_path / "mds" / split, writers.mds_samples(2))
        writers.llmc(tmp_path / "tokens" / f"{split}.bin", writers.documents(1, "uint16")[0])
    for name in ("mds", "tokens"):
        with pytest.raises(HeadraceError, match="holds several splits") as caught:
            StreamingDataset(tmp_path / name)
        assert len(StreamingDataset(re.search(r"train: ([^;)]+)", str(caught.value))[1])) == (2 if name == "mds" else 1)
