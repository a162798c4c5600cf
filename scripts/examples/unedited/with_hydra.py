"""A Hydra app that knows nothing of isorun. It writes its metrics to TensorBoard."""

import os
from typing import Any

import hydra
import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter


@hydra.main(version_base=None, config_path=".", config_name="with_hydra")
def main(config: Any) -> None:
    x = torch.linspace(-3, 3, 1024)[:, None]
    model = nn.Sequential(nn.Linear(1, config.model.width), nn.Tanh(), nn.Linear(config.model.width, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=config.optim.lr)
    done = 0
    if os.path.exists("checkpoint.pt"):
        done, weights = torch.load("checkpoint.pt")
        model.load_state_dict(weights)

    with SummaryWriter("tensorboard") as writer:
        for epoch in range(done + 1, config.epochs + 1):
            for batch in x[torch.randperm(len(x))].split(config.data.batch_size * config.optim.accumulate):
                optimizer.zero_grad()
                for piece in batch.split(config.data.batch_size):
                    ((model(piece) - piece.sin()).square().sum() / len(batch)).backward()
                optimizer.step()
            writer.add_scalar("val/error", (model(x) - x.sin()).square().mean().item(), epoch)
            torch.save((epoch, model.state_dict()), "checkpoint.pt")


if __name__ == "__main__":
    main()
