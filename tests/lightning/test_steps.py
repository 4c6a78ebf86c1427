"""However a run is set up or cut up, its steps are optimizer steps, and those of the unbroken run."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback
from lightning.pytorch.utilities import CombinedLoader

from headrace import CombinedStreamingDataset, HeadraceError, StreamingDataLoader, StreamingDataset
from tests.lightning.test_datamodule import fit, module
from tests.lightning.test_resume import PullsTwo
from tests.samples import write
from tests.topology.ranks import on_ranks
from tests.training import Recorder, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data"), range(40))


def setting(hook, count):
    return LambdaCallback(**{hook: lambda trainer, *_: setattr(trainer, "accumulate_grad_batches", count)})


ACCUMULATORS = {
    "scheduler": lambda: {"callbacks": [GradientAccumulationScheduler({0: 3})]},
    "at the start": lambda: {"callbacks": [setting("on_train_start", 3)]},
    "at each batch": lambda: {"callbacks": [setting("on_train_batch_start", 3)]},
    "from another count": lambda: {"callbacks": [setting("on_train_epoch_start", 3)], "accumulate_grad_batches": 2},
    "pulled": lambda: {"model": PullsTwo()},
}


@pytest.mark.parametrize("way", ACCUMULATORS)
def test_batch_at_counts_optimizer_steps(way, path, tmp_path):
    steps, checkpoints = fit(module(path), tmp_path, **ACCUMULATORS[way]())
    assert [len(step) for step in steps] == ([8] * 10 if way == "pulled" else [12, 12, 12, 4] * 2)
    loader = StreamingDataLoader(StreamingDataset(path))
    loader.load_state_dict(torch.load(checkpoints[5]))
    assert loader.state_dict()["step"] == 6
    assert [sorted(loader.batch_at(step).tolist()) for step in range(len(steps))] == steps


@pytest.mark.parametrize("way", list(ACCUMULATORS)[:4])
def test_skip_steps_counts_optimizer_steps(way, path):
    whole = fit(module(path), **ACCUMULATORS[way]())[0]
    assert fit(module(path, skip_steps={5: 2}), **ACCUMULATORS[way]())[0] == whole[:5] + whole[7:]
    assert fit(module(path, skip_steps={2: 3}), **ACCUMULATORS[way]())[0] == whole[:2] + whole[5:]


def test_a_callback_may_not_change_a_stated_global_batch(path):
    with pytest.raises(HeadraceError, match="would change the global_batch_size. Give batch_size=8"):
        fit(module(path, batch_size=None, global_batch_size=8), callbacks=[setting("on_train_start", 2)])


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize("every", [2, 3])
def test_stages_of_other_data_come_in_the_same_epochs(every, estimates, tmp_path):
    class Stages(L.LightningDataModule):
        def train_dataloader(self):
            epoch = self.trainer.current_epoch
            return StreamingDataLoader(range(100 * epoch, 100 * epoch + 8 + epoch), 4, shuffle=True)

    options = {"max_epochs": 4, "reload_dataloaders_every_n_epochs": every}
    steps, checkpoints = fit(Stages(), tmp_path, model=Recorder(estimates=estimates), **options)
    assert [step[0] // 100 for step in steps] == [epoch // every * every for epoch in range(4) for _ in range(2)]
    for checkpoint in checkpoints:
        assert fit(Stages(), None, checkpoint, Recorder(estimates=estimates), **options)[0] == steps, checkpoint


@pytest.mark.parametrize("own_loader", [False, True])
@pytest.mark.parametrize("stops", [(3, 4, 13), (5, 10)])
def test_calling_fit_again_goes_on_in_the_same_epoch(stops, own_loader, path):
    data = StreamingDataLoader(StreamingDataset(path), 4, shuffle=True) if own_loader else module(path)
    model, trainer = Recorder(), quiet_trainer(max_epochs=3, accumulate_grad_batches=2)
    for stop in (*stops, -1):
        trainer.fit_loop.epoch_loop.max_steps = stop
        trainer.fit(model, data)
        next(iter(data if own_loader else data.train_dataloader()))
    assert model.steps == fit(module(path), max_epochs=3, accumulate_grad_batches=2)[0]
    assert trainer.current_epoch == 3


def test_a_further_fit_on_other_data_starts_that_in_a_new_epoch(path):
    model, trainer = Recorder(), quiet_trainer(max_epochs=2, max_steps=3)
    trainer.fit(model, module(path))
    trainer.fit_loop.epoch_loop.max_steps = -1
    trainer.fit(model, module(range(100, 112)))
    assert sorted(id_ for step in model.steps[3:] for id_ in step) == list(range(100, 112))


def test_a_look_before_fit_moves_nothing_and_does_not_use_up_a_resume(path):
    expected, loader = fit(module(path))[0], StreamingDataLoader(StreamingDataset(path), 4, shuffle=True)
    assert len([next(iter(loader)), *loader]) == 11
    assert fit(loader)[0] == expected
    loader = StreamingDataLoader(StreamingDataset(path), 4, shuffle=True)
    loader.skip(3)
    next(iter(loader))
    assert fit(loader)[0] == expected[3:]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_limit_inside_a_step_passes_over_nothing_of_a_mixture(ranks, path):
    def run():
        data = module(path, weights=[1], batch_size=2 // ranks)
        return fit(data, devices=ranks, max_epochs=4, limit_train_batches=5, accumulate_grad_batches=4)[0]

    steps = on_ranks(ranks, run)[0]
    assert [len(step) for step in steps] == [8, 2] * 4
    assert sorted(id_ for step in steps for id_ in step) == list(range(40))


@pytest.mark.parametrize("at", [3, 15])
def test_the_epoch_goes_on_when_a_source_is_removed(at, tmp_path):
    kept, removed = write(tmp_path / "kept", range(200)), write(tmp_path / "removed", range(1000, 1460))
    checkpoint = fit(module([kept, removed], batch_size=30), tmp_path, max_epochs=1)[1][at - 1]
    loader = StreamingDataLoader(CombinedStreamingDataset([StreamingDataset(kept)]), 30, drop_last=False, shuffle=True)
    steps = fit(loader, checkpoint=checkpoint, max_epochs=1)[0]
    assert sorted(id_ for step in steps for id_ in step if id_ < 1000) == list(range(200))


def test_the_seed_is_seed_everythings_and_then_the_checkpoints(path, tmp_path):
    def run(everything, checkpoint=None, **options):
        L.seed_everything(everything)
        model, data = Recorder(), module(path, val_split=0.2, **options)
        steps, checkpoints = fit(data, tmp_path / str(everything), checkpoint, model, max_epochs=1)
        assert sorted(data.train_dataloader().batch_at(7).tolist()) == steps[7]
        return steps, checkpoints, torch.cat(model.validated).tolist()

    (first, checkpoints, held_out), (second, _, also_held_out) = run(0), run(2)
    assert first != second
    assert held_out == also_held_out
    assert run(3, seed=0)[0] == run(4, checkpoints[2])[0] == first
    with pytest.raises(HeadraceError, match="saved with seed=0"):
        run(0, checkpoints[2], seed=1)


def test_ranks_that_add_their_number_to_the_seed_still_share_one_order(path):
    def rank():
        trainer, model = quiet_trainer(devices=2, max_epochs=1), Recorder()
        L.seed_everything(7 + trainer.global_rank)
        trainer.fit(model, module(path, batch_size=2))
        return model.steps

    assert on_ranks(2, rank)[0] == fit(module(path, seed=7), max_epochs=1)[0]


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


class SizedWrapper(Wrapper):
    def __len__(self):
        return len(self.loader)


@pytest.mark.parametrize("kind", [Wrapper, SizedWrapper])
def test_a_wrapped_loader_trains_but_its_checkpoints_are_refused(kind, tmp_path):
    def wrapped():
        return kind(StreamingDataLoader(range(40), 4, shuffle=True))

    with pytest.raises(HeadraceError, match="would not resume exactly.*wraps the loader"):
        fit(wrapped(), tmp_path)
    model, trainer = Recorder(), quiet_trainer(max_epochs=1)
    trainer.fit(model, wrapped(), wrapped())
    assert len(model.steps) == len(model.validated) == 10
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    with pytest.raises(HeadraceError, match="The model was saved, but"):
        trainer.save_checkpoint(tmp_path / "whole.ckpt")
    assert torch.load(tmp_path / "whole.ckpt")["global_step"] == 10
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(Recorder(), StreamingDataLoader(range(40), 4), wrapped())
    trainer.save_checkpoint(tmp_path / "whole.ckpt")


def test_a_short_loader_that_starts_again_inside_a_step(tmp_path):
    def loaders():
        return CombinedLoader(
            [StreamingDataLoader(range(24), 4), StreamingDataLoader(range(100, 112), 4)], "max_size_cycle"
        )

    steps = fit(loaders(), max_epochs=1, accumulate_grad_batches=2)[0]
    assert sorted(id_ for step in steps for id_ in step) == sorted([*range(24), *range(100, 112), *range(100, 112)])
    with pytest.raises(HeadraceError, match="starts again in the middle of a step"):
        fit(loaders(), tmp_path, accumulate_grad_batches=2)
