"""Run by `nox -s trainers`."""

import doctest
import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from headrace import Buckets, CombinedStreamingDataset, HeadraceError, PadCollate, StreamingDataLoader, StreamingDataset
from headrace.cli import main
from tests.samples import write
from tests.topology.ranks import ROOT, in_process, on_ranks

transformers = pytest.importorskip("transformers", reason="Run by `nox -s trainers`.")
from accelerate import Accelerator  # noqa: E402
from accelerate.utils import gather_object  # noqa: E402

from headrace.transformers import StreamingTrainer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
GPT2 = transformers.GPT2LMHeadModel
T5 = transformers.T5ForConditionalGeneration


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A sample's first token is its id."""
    rng = np.random.default_rng(0)
    tokens = [np.append(n, rng.integers(1, 99, rng.integers(2, 14))).astype("u2") for n in range(63)]
    rows = [{"input_ids": each, "labels": each, "note": "unused"} for each in tokens]
    return str(write(tmp_path_factory.mktemp("data"), rows))


@pytest.fixture(scope="module")
def distilgpt2():
    """Fetched by a new interpreter, since this one sends no DNS queries."""
    fetch = "import huggingface_hub as hub, os\n"
    fetch += (
        "for name in 'config.json', 'model.safetensors': path = hub.hf_hub_download('distilbert/distilgpt2', name)\n"
    )
    fetch += "print(os.path.dirname(path))"
    variables = {name: each for name, each in os.environ.items() if name != "RES_OPTIONS"}
    done = subprocess.run([sys.executable, "-c", fetch], env=variables, capture_output=True, text=True, timeout=250)
    if done.returncode:
        pytest.skip(f"distilgpt2 can't be fetched: {done.stderr[-200:]}")
    return done.stdout.strip()


def model_of(pretrained=None):
    torch.manual_seed(0)
    if pretrained is None:
        return GPT2(transformers.GPT2Config(vocab_size=99, n_embd=8, n_layer=1, n_head=1, **NO_DROPOUT))
    model = GPT2.from_pretrained(pretrained, **NO_DROPOUT).requires_grad_(False)
    model.transformer.h[-1].requires_grad_(True)  # Two cores can't pass all the gradients between three ranks.
    return model


class Recording(StreamingTrainer):
    kill_at = None

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.steps = {}

    def training_step(self, model, inputs, *more):
        if self.state.global_step == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        self.steps.setdefault(self.state.global_step, []).extend(gather_object(inputs["input_ids"][:, 0].tolist()))
        return super().training_step(model, inputs, *more)


def trainer_of(data, folder, pretrained=None, dataset=None, buckets=None, kind=Recording, **arguments):
    defaults = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 4, "num_train_epochs": 2}
    defaults |= {"use_cpu": True, "disable_tqdm": True, "save_steps": 3, "optim": "sgd", "learning_rate": 0.01}
    return kind(
        model_of(pretrained),
        transformers.TrainingArguments(str(folder), **defaults | arguments),
        train_dataset=StreamingDataset(data) if dataset is None else dataset,
        eval_dataset=StreamingDataset(data).select(range(25)),
        data_collator=PadCollate(),
        compute_metrics=lambda each: {
            "ids": each.label_ids[:, 0].tolist(),
            "top": each.predictions[:, :2].mean().item(),
        },
        preprocess_logits_for_metrics=lambda logits, _: logits.amax(-1),
        buckets=buckets,
    )


def run(data, folder, checkpoint=None, kill_at=None, options=None):
    trainer = trainer_of(data, folder, **options or {})
    trainer.kill_at = kill_at
    trainer.train(checkpoint and str(checkpoint))
    metrics, steps = trainer.evaluate(), [sorted(each) for each in trainer.steps.values()]
    assert metrics["eval_ids"] == list(range(25))
    return steps, [metrics["eval_loss"], metrics["eval_top"], trainer.state.epoch]


def test_a_real_model_is_killed_on_two_ranks_and_resumed_on_one_and_on_three(data, distilgpt2, tmp_path, capsys):
    def options(accumulate, **more):
        return {"pretrained": distilgpt2, "gradient_accumulation_steps": accumulate, "max_steps": 8, **more}

    steps, metrics = in_process(run, data, tmp_path / "unbroken", None, None, options(6, save_strategy="no"))
    assert sorted(id_ for step in steps[:6] for id_ in step) == list(range(63))
    with pytest.raises((EOFError, AssertionError)):
        on_ranks(2, run, data, tmp_path / "killed", None, 5, options(3, dataloader_num_workers=1))
    checkpoint, expected = tmp_path / "killed/checkpoint-3", [steps[3:], pytest.approx(metrics, rel=1e-4)]
    assert in_process(run, data, tmp_path / "one", checkpoint, None, options(6, save_strategy="no")) == expected
    assert (
        on_ranks(3, run, data, tmp_path / "three", checkpoint, None, options(2, save_strategy="no")) == [expected] * 3
    )
    loader = StreamingDataLoader(StreamingDataset(data), collate_fn=list)
    loader.load_state_dict(json.loads((checkpoint / "trainer_state.json").read_text()))
    assert sorted(each["input_ids"][0] for each in loader.batch_at(1)) == steps[1]
    capsys.readouterr()
    assert main(["show", data, "--step", "7", "--checkpoint", str(checkpoint), "--json"]) == 0
    assert sorted(each["index"] for each in json.loads(capsys.readouterr().out)["samples"]) == steps[7]


def by_hand(data, pretrained, folder, kill_at=None):
    accelerator, model = Accelerator(cpu=True), model_of(pretrained)
    dataset, options = StreamingDataset(data, columns=["input_ids", "labels"]), {"collate_fn": PadCollate()}
    loader = StreamingDataLoader(dataset, 3, global_batch_size=12, shuffle=True, **options).on(accelerator)
    validation = StreamingDataLoader(dataset.select(range(25)), 4, **options).on(accelerator)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
    if folder.exists():
        accelerator.load_state(folder)

    def losses(batch):
        logits = model(batch["input_ids"].long()).logits[:, :-1].transpose(1, 2)
        return torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="none").sum(1)

    steps = [[]]
    for batch in loader:
        with accelerator.accumulate(model):
            parts = accelerator.num_processes * accelerator.gradient_accumulation_steps
            accelerator.backward(losses(batch).sum() * parts / loader.step_totals.samples / 10)
            optimizer.step()
            optimizer.zero_grad()
        steps[-1] += accelerator.gather_for_metrics(batch["input_ids"][:, 0].long()).tolist()
        if accelerator.sync_gradients:
            steps.append([])
            if kill_at and len(steps) == 3:
                accelerator.save_state(folder)
            if len(steps) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
    with torch.no_grad():
        metric = torch.cat([accelerator.gather_for_metrics(losses(batch)) for batch in validation])
    return list(map(sorted, steps[:-1])), [len(metric), metric.mean().item()]


def test_the_same_under_accelerate(data, distilgpt2, tmp_path):
    steps, metric = in_process(by_hand, data, distilgpt2, tmp_path / "none")
    with pytest.raises((EOFError, AssertionError)):
        on_ranks(2, by_hand, data, distilgpt2, tmp_path / "run", 4)
    expected = [steps[2:], pytest.approx(metric, rel=1e-4)]
    assert in_process(by_hand, data, distilgpt2, tmp_path / "run") == expected
    assert on_ranks(3, by_hand, data, distilgpt2, tmp_path / "run") == [expected] * 3


def test_it_trains_as_the_plain_trainer_does_on_the_same_order(data, tmp_path):
    def train(kind):
        rows = [
            {key: each.astype(int) for key, each in row.items()}
            for row in StreamingDataset(data, columns=["input_ids", "labels"])
        ]
        args = {"train_sampling_strategy": "sequential", "gradient_accumulation_steps": 5, "num_train_epochs": 1.5}
        args |= {"use_cpu": True, "per_device_train_batch_size": 3, "eval_strategy": "epoch", "learning_rate": 0.01}
        arguments = transformers.TrainingArguments(str(tmp_path), disable_tqdm=True, **args)
        trainer = kind(model_of(), arguments, train_dataset=rows, eval_dataset=rows, data_collator=PadCollate())
        trainer.train()
        return [(each["step"], each["eval_loss"]) for each in trainer.state.log_history if "eval_loss" in each]

    ours, theirs = (in_process(train, kind) for kind in (StreamingTrainer, transformers.Trainer))
    assert np.ravel(ours) == pytest.approx(np.ravel(theirs))
    assert [step for step, _ in ours] == [5, 8]


@pytest.mark.parametrize("kind", ["budget", "device", "mixture"])
def test_buckets_and_mixtures_resume_on_other_ranks(data, kind, tmp_path):
    def options(accumulate):
        view = StreamingDataset(data).select
        mixture = CombinedStreamingDataset([view(range(20)), view(range(20, 63))], weights={0: [1, 0], 4: [1, 2]})
        lengths = [len(row["input_ids"]) for row in StreamingDataset(data)]
        return {
            "budget": {"buckets": Buckets(lengths, budget=100), "gradient_accumulation_steps": accumulate},
            "device": {"buckets": Buckets(lengths, bounds=[7, 14], sizes=[12, 6], device_budget=28)},
            "mixture": {
                "dataset": mixture,
                "gradient_accumulation_steps": 2 * accumulate,
                "dataloader_drop_last": True,
            },
        }[kind]

    steps, metrics = in_process(run, data, tmp_path, None, None, options(3))
    assert metrics[2] == 2
    assert len(steps) > 6
    if kind != "mixture":
        assert sorted(id_ for step in steps for id_ in step) == sorted(2 * list(range(63)))
    resumed = on_ranks(3, run, data, tmp_path / "three", tmp_path / "checkpoint-3", None, options(1))[0]
    assert [sorted(set(step)) for step in resumed[0]] == [sorted(set(step)) for step in steps[3:]]


def test_resumes_at_an_epochs_end_with_another_batch_size_and_when_finished(data, tmp_path):
    options = {"per_device_train_batch_size": 7}
    steps, _ = in_process(run, data, tmp_path, None, None, options)
    assert in_process(run, data, tmp_path / "a", tmp_path / "checkpoint-9", None, options)[0] == steps[9:]
    assert in_process(run, data, tmp_path / "b", tmp_path / "checkpoint-18", None, options)[0] == []
    smaller, metrics = in_process(run, data, tmp_path / "c", tmp_path / "checkpoint-6")
    assert sorted(id_ for step in steps[:6] + smaller for id_ in step) == sorted(2 * list(range(63)))
    assert metrics[2] == 2


def test_a_mean_loss_is_weighed_by_each_batchs_share(data, tmp_path):
    class Line(torch.nn.Linear):
        def forward(self, input_ids, labels):
            return {"loss": ((super().forward(input_ids[:, :2] / 99)[:, 0] - labels[:, 0] / 63) ** 2).mean()}

    def train(accumulate):
        torch.manual_seed(0)
        options = {"use_cpu": True, "optim": "sgd", "learning_rate": 0.3, "gradient_accumulation_steps": accumulate}
        arguments = transformers.TrainingArguments(str(tmp_path), save_strategy="no", disable_tqdm=True, **options)
        model, buckets = Line(2, 1), Buckets(bounds=[7, 14], sizes=[11, 7])
        StreamingTrainer(model, arguments, PadCollate(), StreamingDataset(data), buckets=buckets).train()
        return model.weight[0].tolist()

    assert on_ranks(3, train, 2)[0] == pytest.approx(in_process(train, 1), rel=1e-5)


def test_the_seed_comes_from_the_arguments(data, tmp_path):
    def first(**arguments):
        return in_process(run, data, tmp_path, None, None, {"max_steps": 2, **arguments})[0]

    assert first(seed=1) != first(seed=2) == first(seed=1, data_seed=2)


def test_as_the_first_base_of_a_seq2seq_trainer(data, tmp_path):
    class Translator(StreamingTrainer, transformers.Seq2SeqTrainer):
        pass

    def predict():
        torch.manual_seed(0)
        config = transformers.T5Config(
            vocab_size=99, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=1, decoder_start_token_id=0
        )
        options = {"predict_with_generate": True, "generation_max_length": 4, "max_steps": 2, "learning_rate": 0.0}
        arguments = transformers.Seq2SeqTrainingArguments(str(tmp_path), use_cpu=True, disable_tqdm=True, **options)
        trainer = Translator(T5(config), arguments, train_dataset=StreamingDataset(data), data_collator=PadCollate())
        trainer.train()
        result = trainer.predict(StreamingDataset(data).select(range(25)))
        return result.label_ids[:, 0].tolist(), result.predictions.tolist()

    alone = in_process(predict)
    assert alone[0] == list(range(25))
    assert on_ranks(3, predict) == [alone] * 3


def test_the_manuals_code_runs(data, tmp_path, monkeypatch):
    def page():
        names = {"model": model_of(), "transformers": transformers, "PadCollate": PadCollate, "Buckets": Buckets}
        blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/trainers.md").read_text(), re.MULTILINE | re.DOTALL)
        names |= {"StreamingDataset": StreamingDataset}
        exec("".join(code for code in blocks if "StreamingTrainer" in code), names)
        exec(doctest.script_from_examples(StreamingTrainer.__doc__), names | {"model": model_of()})
        return sorted(os.listdir("runs"))

    monkeypatch.chdir(tmp_path)
    write("data/chats", [{"input_ids": np.arange(2 + n % 9), "labels": np.arange(2 + n % 9)} for n in range(40)])
    assert in_process(page)[0].startswith("checkpoint-")


def test_a_checkpoint_of_the_plain_trainer(data, tmp_path):
    def resume(**arguments):
        trainer = trainer_of(data, tmp_path, max_steps=5, **arguments)
        try:
            trainer.train(True)
        except HeadraceError as error:
            return str(error)
        return list(trainer.steps)

    in_process(run, data, tmp_path, None, None, {"max_steps": 3})
    state = json.loads((path := tmp_path / "checkpoint-3/trainer_state.json").read_text())
    del state["stateful_callbacks"]["headrace"]
    path.write_text(json.dumps(state))
    assert "no position of a headrace loader" in in_process(resume)
    assert in_process(lambda: resume(ignore_data_skip=True)) == [3, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches is set"),
        ({"train_sampling_strategy": "group_by_length"}, r"Buckets\(budget"),
        (
            {"buckets": Buckets(np.arange(63) % 14 + 1, bounds=[4, 14], sizes=[4, 8], device_budget=28)},
            "need 1 to 4 batches",
        ),
        ({"buckets": Buckets(np.arange(63) % 3), "gradient_accumulation_steps": 5}, "dataloader_drop_last=True"),
    ],
)
def test_what_cannot_be_honoured(data, options, message, tmp_path):
    with pytest.raises(AssertionError, match=f"HeadraceError: .*{message}"):
        in_process(run, data, tmp_path, None, None, options)


def test_an_unknown_layout_is_refused(data, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "get_batch_samples", lambda self, iterator: None)
    with pytest.raises(HeadraceError, match="get_batch_samples that headrace does not know"):
        trainer_of(data, tmp_path)


def test_the_plain_trainer_on_two_ranks_names_ours(data, tmp_path):
    def train():
        arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, disable_tqdm=True)
        transformers.Trainer(model_of(), arguments, train_dataset=StreamingDataset(data)).train()

    with pytest.raises(AssertionError, match="use headrace.transformers.StreamingTrainer"):
        on_ranks(2, train)
