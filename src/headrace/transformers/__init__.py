"""Hugging Face's Trainer as a host. It needs the extra `transformers`."""

from importlib.util import find_spec

if not (find_spec("transformers") and find_spec("accelerate")):
    raise ImportError('headrace.transformers needs transformers and accelerate: pip install "headrace[transformers]"')

from headrace.transformers.trainer import StreamingTrainer

__all__ = ["StreamingTrainer"]
