"""A language model that is small enough to train on a laptop's CPU, for the demo and the configs."""

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional


class TinyLanguageModel(LightningModule):
    """Predicts each token from the `context` before it. A batch is a tensor of blocks of tokens.

    The default vocabulary has one token for each byte.

    Example:
        >>> from headrace.lightning.example import TinyLanguageModel
        >>> tuple(TinyLanguageModel()(torch.zeros(4, 16, dtype=torch.long)).shape)
        (4, 256, 16)
    """

    def __init__(self, vocabulary: int = 256, context: int = 8, width: int = 128, learning_rate: float = 0.005) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.embedding = nn.Embedding(vocabulary, width // 4)
        self.layers = nn.Sequential(
            nn.ConstantPad1d((context - 1, 0), 0.0),
            nn.Conv1d(width // 4, width, context),
            nn.GELU(),
            nn.Conv1d(width, vocabulary, 1),
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.layers(self.embedding(tokens).transpose(1, 2))
        return logits

    def loss(self, blocks: torch.Tensor) -> torch.Tensor:
        blocks = blocks.long()
        return functional.cross_entropy(self(blocks[:, :-1]), blocks[:, 1:])

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = self.loss(batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("val_loss", self.loss(batch), batch_size=len(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.learning_rate)
