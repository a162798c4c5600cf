"""A model with large activations, and gradient accumulation done so that a split batch gives the same weights."""

import torch
from torch import nn
from train_digits import DEVICE, VALIDATION_SIZE, load_digits

import isorun


def fit(batch_size: int, grad_accum: int, lr: float, steps: int, seed: int = 0) -> dict[str, float]:
    images, labels = load_digits()
    enlarge = [nn.Upsample(64), nn.Conv2d(1, 32, 3, padding=1), nn.GELU(), nn.AvgPool2d(8)]
    model = nn.Sequential(*enlarge, nn.Flatten(), nn.Linear(32 * 8 * 8, 10)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    order = torch.Generator().manual_seed(seed)

    for step in range(1, steps + 1):
        # The effective batch is drawn whole and only then cut, so its samples do not depend on the split.
        batch = torch.randint(len(images) - VALIDATION_SIZE, (batch_size * grad_accum,), generator=order)
        optimizer.zero_grad()
        total = 0.0
        for piece in batch.split(batch_size):
            loss = nn.functional.cross_entropy(model(images[piece]), labels[piece]) / grad_accum
            loss.backward()
            total += loss.item()
        optimizer.step()
        isorun.log(loss=total, step=step)

    if run := isorun.current():
        torch.save(model.state_dict(), run.dir / "model.pt")
    with torch.no_grad():  # in pieces too, or validation would set the peak
        guesses = torch.cat([model(piece).argmax(1) for piece in images[-VALIDATION_SIZE:].split(batch_size)])
    return {"accuracy": (guesses == labels[-VALIDATION_SIZE:]).float().mean().item()}
