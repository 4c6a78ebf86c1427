"""The real albumentations and torchvision. `nox -s vision` installs them."""

import os

import numpy as np
import pytest
import torch

from headrace import HeadraceError, StreamingDataLoader, StreamingDataModule, StreamingDataset, Topology, optimize
from tests.samples import write
from tests.training import Recorder, quiet_trainer

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Importing it would otherwise ask the internet for a newer version.
A = pytest.importorskip("albumentations")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")

# Every pixel differs, and every sample is this picture. So equal results mean equal draws.
MASK = np.arange(256, dtype=np.uint8).reshape(16, 16)
IMAGE = np.stack([MASK] * 3, axis=-1)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    samples = [{"id": number, "image": IMAGE, "mask": MASK, "label": number % 3} for number in range(18)]
    return write(tmp_path_factory.mktemp("pictures"), samples)


def albumentations(seed=None):
    flips = A.OneOf([A.HorizontalFlip(), A.RandomRotate90()], p=0.8)
    geometry, noise = A.Compose([A.RandomCrop(8, 8), flips], seed=seed), A.Compose([A.GaussNoise(p=1)], seed=seed)

    def transform(sample):
        pair = geometry(image=sample["image"], mask=sample["mask"])
        noisy = noise(image=pair["image"])["image"]
        return {"id": sample["id"], "image": pair["image"][..., 0].copy(), "mask": pair["mask"].copy(), "noisy": noisy}

    return transform


def torchvision():
    geometry, noise = v2.Compose([v2.RandomCrop(8), v2.RandomHorizontalFlip()]), v2.GaussianNoise()

    def transform(sample):
        image, mask = geometry(v2.functional.to_image(sample["image"]), tv_tensors.Mask(sample["mask"]))
        return {"id": sample["id"], "image": image[0], "mask": mask, "noisy": noise(image / 255)}

    return transform


RECIPES = {"albumentations": albumentations, "with a seed": lambda: albumentations(7), "torchvision": torchvision}


def pixels(batch):
    assert torch.equal(batch["image"], batch["mask"])
    rows = zip(batch["id"].tolist(), batch["image"].numpy(), batch["noisy"].numpy(), strict=True)
    return [(id_, image.tobytes(), noisy.tobytes()) for id_, image, noisy in rows]


def run(path, recipe, ranks, workers, steps, state=None):
    """Each step's pixels over all ranks, each of which makes its own transform, and the state after them."""
    taken = [[] for _ in range(steps)]
    for rank in range(ranks):
        dataset = StreamingDataset(path, transform=recipe(), shuffle=True, seed=1)
        loader = StreamingDataLoader(dataset, global_batch_size=6, num_workers=workers, topology=Topology(rank, ranks))
        if state:
            loader.load_state_dict(state)
        for step, batch in zip(taken, (batch for _ in range(3) for batch in loader), strict=False):
            step += pixels(batch)
    return list(map(sorted, taken)), loader.state_dict()


class Pixels(Recorder):
    def training_step(self, batch, batch_idx):
        self.seen = [*getattr(self, "seen", []), sorted(pixels(batch))]
        return self.learn(batch)


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_the_same_pixels_on_any_topology_and_across_a_resume(recipe, path, tmp_path):
    expected, _ = run(path, recipe, 1, 0, 6)
    assert len({noisy for step in expected for *_, noisy in step}) == 36
    assert len({image for step in expected for _, image, _ in step}) > 25
    for ranks, workers in [(1, 2), (3, 0), (3, 2)]:
        assert run(path, recipe, ranks, workers, 6)[0] == expected
    _, state = run(path, recipe, 1, 2, 2)
    assert run(path, recipe, 3, 0, 4, state)[0] == expected[2:]

    def fit(steps, workers, checkpoint=None):
        data = StreamingDataModule(path, global_batch_size=6, seed=1, num_workers=workers, train_transform=recipe())
        model, trainer = Pixels(), quiet_trainer(max_steps=steps)
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model.seen

    assert fit(2, 0) + fit(6, 2, tmp_path / "last.ckpt") == expected


def test_a_compose_that_reseeds_itself_in_a_spawned_worker(path):
    def one_epoch(**options):
        loader = StreamingDataLoader(StreamingDataset(path, transform=albumentations(7)), 6, **options)
        return list(map(pixels, loader))

    assert one_epoch(num_workers=1, multiprocessing_context="spawn") == one_epoch()


def test_two_composes_with_one_seed_stay_paired(path):
    def crop():
        compose = A.Compose([A.RandomCrop(8, 8)], seed=7)
        return lambda image: compose(image=image)["image"].copy()

    dataset = StreamingDataset(path, transform={"image": crop(), "mask": crop()})
    (batch,) = StreamingDataLoader(dataset, 18, num_workers=1)
    assert torch.equal(batch["image"][..., 0], batch["mask"])
    assert len(batch["mask"].unique(dim=0)) > 9


def test_one_crop_for_two_fields_is_refused(path):
    crop, to_image = v2.RandomCrop(8), v2.ToImage()
    dataset = StreamingDataset(path, transform={"image": [to_image, crop], "mask": [to_image, crop]})
    with pytest.raises(HeadraceError, match="RandomCrop.*both 'image' and 'mask'"):
        next(iter(StreamingDataLoader(dataset, 2)))


def test_mixup_is_for_training_only_and_can_be_replayed(path):
    def as_pair(sample):
        return v2.functional.to_image(sample["image"]).float() * sample["label"], sample["label"]

    transforms = {"train_transform": as_pair, "eval_transform": as_pair}
    mixup = v2.MixUp(num_classes=3)
    data = StreamingDataModule(path, path, batch_size=6, num_workers=1, train_batch_transform=mixup, **transforms)
    train = data.train_dataloader()
    for step, (images, labels) in enumerate(train):
        assert ((labels > 0) & (labels < 1)).any()
        assert torch.equal(train.batch_at(step, part=0)[0], images)
    assert next(iter(data.val_dataloader()))[1].tolist() == [0, 1, 2] * 2


def test_boxes_and_masks_are_not_stored_as_plain_tensors(tmp_path):
    boxes = tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYXY", canvas_size=(16, 16))
    for value in (boxes, tv_tensors.Mask(MASK), tv_tensors.KeyPoints([[1, 1]], canvas_size=(16, 16))):
        with pytest.raises(HeadraceError, match=f"it is a {type(value).__name__}.*wrap it again in a transform"):
            optimize(lambda _, value=value: {"target": value}, [0], tmp_path / type(value).__name__, num_workers=1)

    def store(_):
        return {"image": v2.functional.to_image(IMAGE), "boxes": boxes.as_subclass(torch.Tensor)}

    optimize(store, [0], tmp_path / "out", num_workers=1)
    wrap = {"boxes": lambda plain: tv_tensors.wrap(plain, like=boxes)}
    flipped = StreamingDataset(tmp_path / "out", transform=[wrap, v2.RandomHorizontalFlip(1)])[0]
    assert flipped["boxes"].tolist() == [[14, 0, 16, 2]]
    assert flipped["image"][0].tolist() == MASK[:, ::-1].tolist()
