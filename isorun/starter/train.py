"""Learns to guess the next letter of Python's own manual, which every Python ships with."""

from pydoc_data.topics import topics

import torch
from torch import nn

import isorun

CONTEXT = 8


def fit(hidden: int = 64, lr: float = 3e-3, steps: int = 300) -> dict[str, float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    windows = torch.tensor(list(text), device=device).unfold(0, CONTEXT + 1, 1)
    train = windows[:-20_000]
    validation = windows[-20_000 + CONTEXT :]

    model = nn.Sequential(
        nn.Embedding(128, 16), nn.Flatten(), nn.Linear(CONTEXT * 16, hidden), nn.GELU(), nn.Linear(hidden, 128)
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    for step in range(1, steps + 1):
        batch = train[torch.randint(len(train), (256,), device=device)]
        loss = nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            isorun.log(loss=loss, step=step)  # does nothing when this file runs alone

    with torch.no_grad():
        logits, letters = model(validation[:, :-1]), validation[:, -1]
    if run := isorun.current():
        torch.save(model.state_dict(), run.dir / "model.pt")
    return {
        "val_loss": nn.functional.cross_entropy(logits, letters).item(),
        "accuracy": (logits.argmax(1) == letters).float().mean().item(),
    }


if __name__ == "__main__":
    print(fit())
