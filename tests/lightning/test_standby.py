"""Installed but unused, headrace does nothing. Each program runs in an interpreter that has not imported it."""

import pytest
import torch

from tests.topology.ranks import output_of, started

PROGRAM = """
import sys
import lightning as L
import torch
from lightning.pytorch.callbacks import LambdaCallback
from tests.training import KeepAll, Recorder, quiet_trainer

def unchanged(trainer, *_):
    parts = [trainer, trainer.strategy, trainer.fit_loop, trainer.fit_loop._data_source, trainer._data_connector]
    assert not [name for part in parts for name in vars(part) if callable(getattr(type(part), name, None))]

def plain_run():
    trainer = quiet_trainer(max_epochs=1, callbacks=[LambdaCallback(on_train_batch_end=unchanged)])
    trainer.fit(Recorder(), torch.utils.data.DataLoader(range(8), 2))
    assert {name for name in sys.modules if name.startswith("headrace")} == {"headrace", "headrace.standby"}
"""

ON_WINDOWS = """
sys.modules["fcntl"] = None
plain_run()
import headrace
for name in headrace.__all__:
    try:
        assert getattr(headrace, name).__name__ == "HeadraceError"
    except headrace.HeadraceError as error:
        assert "On Windows, use WSL" in str(error)
"""

FIRST_USED_IN_A_HOOK = """
class Model(Recorder):
    def train_dataloader(self):
        from headrace import StreamingDataLoader
        return StreamingDataLoader(range(24), global_batch_size=4, shuffle=True)

plain_run()
folder, checkpoint = sys.argv[1], sys.argv[2] or None
trainer = quiet_trainer(max_epochs=2, accumulate_grad_batches=2, callbacks=[KeepAll(folder, every_n_train_steps=4)])
trainer.fit(Model(), ckpt_path=checkpoint)
unchanged(trainer)
trainer.save_checkpoint(folder + "/end.ckpt")
"""

IN_THREADS = """
from concurrent.futures import ThreadPoolExecutor
import headrace

def fit(make_loader, **hooks):
    model = Recorder()
    model.train_dataloader = make_loader
    trainer = quiet_trainer(max_epochs=1, callbacks=[LambdaCallback(**hooks)])
    trainer.fit(model)
    return is_taken_on(trainer)

def is_taken_on(trainer):
    return any("ExactResume" in type(each).__name__ for each in trainer.callbacks)

def loader():
    return headrace.StreamingDataLoader(range(8), 2)

def in_thread(function, *arguments, **options):
    return ThreadPoolExecutor(1).submit(function, *arguments, **options).result()
"""

BESIDE_ANOTHER_TRAINER = """
def let_another_train(trainer, _):
    assert in_thread(fit, loader)
    assert not is_taken_on(trainer)

print(fit(loader, on_fit_start=let_another_train))
"""

MADE_BY_A_HELPER = """
print(fit(lambda: in_thread(loader)))
"""


def run(program, *arguments):
    with started("-c", PROGRAM + program, *arguments) as process:
        return output_of(process)


def test_without_posix_a_trainer_works_and_headrace_gives_one_error():
    assert "`max_epochs=1` reached" in run(ON_WINDOWS)


def test_a_loader_that_is_first_built_inside_train_dataloader_resumes(tmp_path):
    run(FIRST_USED_IN_A_HOOK, tmp_path / "unbroken", "")
    run(FIRST_USED_IN_A_HOOK, tmp_path / "resumed", tmp_path / "unbroken" / "0000.ckpt")
    unbroken, resumed = (torch.load(tmp_path / name / "end.ckpt")["steps"] for name in ("unbroken", "resumed"))
    assert [len(step) for step in unbroken] == [4] * 12
    assert resumed == unbroken


@pytest.mark.parametrize("program", [BESIDE_ANOTHER_TRAINER, MADE_BY_A_HELPER], ids=["another Trainer", "a helper"])
def test_a_loader_wakes_the_trainer_that_it_is_made_for_and_no_other(program):
    assert "True" in run(IN_THREADS + program).split()
