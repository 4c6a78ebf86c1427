import json
from pathlib import Path

from tests.golden.make_shapes import loaders, take


def test_buckets_schedules_and_another_block_size_go_on_in_the_same_order(tmp_path):
    saved = json.loads((Path(__file__).parent / "v2-shapes.json").read_text())
    for name, loader in loaders(tmp_path, 9).items():
        loader.load_state_dict(saved[name]["state"])
        assert take(loader, 30) == saved[name]["next"], name
