import os

import pytest

from headrace.system.cpus import usable_cpus

SLURM = {"SLURM_CPUS_PER_TASK": "12", "SLURM_NTASKS_PER_NODE": "8"}


@pytest.mark.parametrize(
    ("allowed", "files", "variables", "expected"),
    [
        (96, {}, {}, 12),
        (96, {"cpu.max": "max 100000\n"}, {}, 12),
        (96, {"cpu.max": "3150000 100000\n"}, {}, 4),
        (96, {"cpu/cpu.cfs_quota_us": "1600000\n", "cpu/cpu.cfs_period_us": "100000\n"}, {}, 2),
        (96, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, {}, 12),
        (12, {}, SLURM, 12),
        (12, {}, SLURM | {"SLURM_NTASKS_PER_NODE": "1"}, 1),
        (2, {}, {}, 1),
    ],
)
def test_the_share_of_one_of_eight_ranks(allowed, files, variables, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("headrace.system.cpus._CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed))
    monkeypatch.setattr(os, "environ", variables)
    assert usable_cpus(8) == expected
