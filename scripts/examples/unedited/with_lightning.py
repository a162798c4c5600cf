"""A Lightning script that knows nothing of isorun. Every `self.log` becomes a metric."""

import argparse
import os
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader


class Sine(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, x: Tensor) -> Tensor:
        self.log("loss", loss := nn.functional.mse_loss(self.net(x), x.sin()))
        return loss

    def validation_step(self, x: Tensor) -> None:
        self.log("val_loss", nn.functional.mse_loss(self.net(x), x.sin()))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--accumulate_grad_batches", type=int, default=1)
    args = parser.parse_args()

    x: Any = torch.linspace(-3, 3, 1024)[:, None]
    trainer = lightning.Trainer(
        max_epochs=5,
        accumulate_grad_batches=args.accumulate_grad_batches,
        callbacks=[ModelCheckpoint(".", save_last=True)],
        log_every_n_steps=8,
    )
    loaders = DataLoader(x, args.batch_size, shuffle=True), DataLoader(x, args.batch_size)
    trainer.fit(Sine(args.lr), *loaders, ckpt_path="last.ckpt" if os.path.exists("last.ckpt") else None)
