"""A transformers script that knows nothing of isorun: a tiny GPT-2, from random weights, on Python's manual."""

import os
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

parser: Any = transformers.HfArgumentParser
(args,) = parser(transformers.TrainingArguments).parse_args_into_dataclasses()

letters = torch.tensor(list(" ".join(topics.values()).encode("ascii", "ignore")[: 32 * 2000])).view(-1, 32)
samples: Any = [{"input_ids": row, "labels": row} for row in letters]
config = transformers.GPT2Config(vocab_size=128, n_positions=32, n_embd=32, n_layer=1, n_head=2)
trainer = transformers.Trainer(
    transformers.GPT2LMHeadModel(config), args, train_dataset=samples[100:], eval_dataset=samples[:100]
)
# The Trainer resumes only if the script passes the checkpoint to train(); the flag alone does nothing.
trainer.train(get_last_checkpoint(args.output_dir) if os.path.isdir(args.output_dir) else None)
trainer.evaluate()
