# One device, on a view that a function builds.
#   python examples/prepare_text.py $(git ls-files '*.py') data/text
#   python examples/train_from_config.py fit --config configs/curated.yaml
seed_everything: 42
ckpt_path: last  # Resumes if there is a checkpoint, and starts afresh if not.
model:
  class_path: headrace.lightning.example.TinyLanguageModel
data:
  train:
    class_path: curate.long_documents
    init_args:
      location: data/text
      shortest: 64
  global_batch_size: 48
trainer:
  devices: 1
  max_steps: 200
  default_root_dir: runs/curated
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        dirpath: runs/curated
        every_n_train_steps: 50
        save_top_k: -1  # Keep them all, to go back to one from before a loss spike.
        save_last: true
        enable_version_counter: false
