"""A plain script that knows nothing of isorun. configs/argparse.yaml reads its metrics from what it prints."""

import argparse
from pathlib import Path

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.linspace(-3, 3, 1024, device=device)[:, None]
model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=args.lr)
done = 0
if args.checkpoint.exists():
    done, weights = torch.load(args.checkpoint)
    model.load_state_dict(weights)

for epoch in range(done + 1, args.epochs + 1):
    for batch in x[torch.randperm(len(x))].split(args.batch_size * args.accumulate):
        optimizer.zero_grad()
        for piece in batch.split(args.batch_size):
            ((model(piece) - piece.sin()).square().sum() / len(batch)).backward()
        optimizer.step()
    print(f"epoch {epoch} | error {(model(x) - x.sin()).square().mean().item():.5f}")
    torch.save((epoch, model.state_dict()), args.checkpoint)
