"""Trains a model to read handwritten digits. It saves a checkpoint each epoch, and resumes from it."""

import gzip
from pathlib import Path

import torch
from torch import Tensor, nn

import isorun

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VALIDATION_SIZE, TEST_SIZE = 397, 200


class RowReader(nn.Module):
    """Reads an image as a sequence of eight rows."""

    def __init__(self) -> None:
        super().__init__()
        self.rows = nn.GRU(8, 64, batch_first=True)
        self.head = nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.rows(images[:, 0])[1][0])
        return logits


def build(model: str) -> nn.Module:
    if model == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    if model == "cnn":
        features = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()]
        return nn.Sequential(*features, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10))
    if model == "gru":
        return RowReader()
    raise ValueError(f"model must be mlp, cnn or gru, not {model!r}")


def load_digits() -> tuple[Tensor, Tensor]:
    """Images and labels, in a shuffled order that is the same for every run."""
    with gzip.open(Path(__file__).with_name("data") / "digits.csv.gz", "rt") as file:
        table = torch.tensor([[float(cell) for cell in line.split(",")] for line in file])
    table = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))].to(DEVICE)
    return table[:, :64].reshape(-1, 1, 8, 8) / 16, table[:, 64].long()


@torch.no_grad()
def accuracy_of(network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    accuracy: Tensor = (network(images).argmax(1) == labels).float().mean()
    return accuracy


def fit(model: str = "cnn", train_size: int = 1200, epochs: int = 10, lr: float = 5e-3, batch_size: int = 32) -> None:
    images, labels = load_digits()
    train_size = min(train_size, len(images) - VALIDATION_SIZE - TEST_SIZE)
    network = build(model).to(DEVICE)
    optimizer = torch.optim.AdamW(network.parameters(), lr=lr)

    run = isorun.current()
    checkpoint, done = run.dir / "checkpoint.pt" if run else None, 0
    if checkpoint and checkpoint.exists():
        saved = torch.load(checkpoint)
        network.load_state_dict(saved["network"])
        optimizer.load_state_dict(saved["optimizer"])
        torch.set_rng_state(saved["rng"])
        done = saved["epoch"]

    for epoch in range(done + 1, epochs + 1):
        for batch in torch.randperm(train_size).split(batch_size):
            loss = nn.functional.cross_entropy(network(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        accuracy = accuracy_of(network, images[-VALIDATION_SIZE:], labels[-VALIDATION_SIZE:])
        print(f"epoch {epoch}: loss {loss.item():.4f}, accuracy {accuracy.item():.4f}")
        isorun.log(accuracy=accuracy, loss=loss, epoch=epoch)
        if checkpoint:
            state = {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
            # Renamed into place, so that a kill never leaves half a checkpoint.
            torch.save({**state, "epoch": epoch}, partial := checkpoint.with_suffix(".partial"))
            partial.replace(checkpoint)


def test(checkpoint: str, model: str) -> dict[str, Tensor]:
    """On digits that neither the training nor the choice of its params has seen."""
    images, labels = load_digits()
    network, unseen = build(model).to(DEVICE), slice(-VALIDATION_SIZE - TEST_SIZE, -VALIDATION_SIZE)
    network.load_state_dict(torch.load(checkpoint)["network"])
    return {"test_accuracy": accuracy_of(network, images[unseen], labels[unseen])}


if __name__ == "__main__":
    fit()
