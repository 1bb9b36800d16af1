"""A usual script for Hugging Face's Trainer. Nothing in here knows of Trainshed."""

import os
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

set_seed(0)
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=8192, n_positions=32, n_embd=128, n_layer=2, n_head=2)
)
data = [{"input_ids": row, "labels": row} for row in torch.randint(8192, (256, 32))]
arguments = TrainingArguments(
    "checkpoints", max_steps=60, save_steps=5, save_total_limit=2, report_to="none", use_cpu=True
)
last = None
if "--resume" in sys.argv and os.path.isdir("checkpoints"):
    last = get_last_checkpoint("checkpoints")
Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=last)
torch.save(model.state_dict(), "model.pt")
