"""Imports MosaicML Streaming without the gigabytes that its example datasets depend on."""

import sys
from importlib.util import find_spec
from unittest.mock import MagicMock

_UNUSED = (
    *("torchvision", "torchvision.datasets", "torchvision.transforms", "torchvision.transforms.functional"),
    *("transformers", "transformers.feature_extraction_utils", "transformers.tokenization_utils_base"),
    *("transformers.models", "transformers.models.auto", "transformers.models.auto.tokenization_auto"),
)


def import_streaming():
    """The real `streaming` package, or None if it is not installed."""
    if find_spec("streaming") is None:
        return None
    absent = [name for name in _UNUSED if find_spec(name.partition(".")[0]) is None]
    sys.modules.update({name: MagicMock(VisionDataset=object) for name in absent})
    try:
        import streaming
    finally:
        for name in absent:
            del sys.modules[name]
    return streaming
