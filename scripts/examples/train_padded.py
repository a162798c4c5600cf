"""A small Transformer on paragraphs of Python's manual, short ones first, each batch padded to its longest.

Its first steps say little about its peak, which is the case that a batch finder cannot see.
"""

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import isorun

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PADDING = 0


class NextLetter(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.letters = nn.Embedding(128, width)
        self.block = nn.TransformerEncoderLayer(width, 2, 32 * width, dropout=0, batch_first=True)
        self.head = nn.Linear(width, 128)

    def forward(self, text: Tensor) -> Tensor:
        future = nn.Transformer.generate_square_subsequent_mask(text.shape[1], device=text.device)
        logits: Tensor = self.head(self.block(self.letters(text), future, is_causal=True))
        return logits.transpose(1, 2)


def fit(batch_size: int, grad_accum: int, steps: int, longest: int, seed: int = 0) -> None:
    paragraphs = [" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")]
    texts = [torch.tensor(list(text.encode("ascii", "ignore"))) for text in paragraphs if len(text) > 100]
    model = NextLetter().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    run = isorun.current()
    checkpoint, done = run.dir / "checkpoint.pt" if run else None, 0
    if checkpoint and checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]

    for step in range(done + 1, steps + 1):
        length = 8 + int(longest * (step / steps) ** 3)
        draw = torch.Generator().manual_seed(seed * steps + step)
        batch = [texts[at][:length] for at in torch.randint(len(texts), (batch_size * grad_accum,), generator=draw)]
        # Divided by the letters of the whole batch: a mean for each piece would depend on the split.
        letters, total = sum(len(text) - 1 for text in batch), 0.0
        optimizer.zero_grad()
        for start in range(0, len(batch), batch_size):
            piece = nn.utils.rnn.pad_sequence(batch[start : start + batch_size], batch_first=True).to(DEVICE)
            loss = nn.functional.cross_entropy(
                model(piece[:, :-1]), piece[:, 1:], ignore_index=PADDING, reduction="sum"
            )
            (loss / letters).backward()
            total += loss.item() / letters
        optimizer.step()
        isorun.log(loss=total, length=length, step=step)
        if checkpoint:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, partial := checkpoint.with_suffix(".partial"))
            partial.replace(checkpoint)
