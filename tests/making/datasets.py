"""Datasets and batch types at the top of a module, where a spawned worker can find them."""

from torch.utils.data import Dataset


class Computed(Dataset):
    """Each sample is a function of its index."""

    def __init__(self, count, function):
        self.count, self.function = count, function

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.function(index)


def as_they_are(samples):
    return samples
