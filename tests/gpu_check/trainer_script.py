"""Hugging Face's Trainer on two ranks that share a GPU, in mixed precision: `python trainer_script.py FOLDER`."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from tests.engine.harness import count_updates, plan_for_a_slow_link

folder, rank, has_gpu = Path(sys.argv[1]), os.environ["RANK"], torch.cuda.is_available()
if has_gpu:
    os.environ.update(NCCL_HOSTID=f"rank{rank}", LOCAL_RANK="0")
set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=100, n_positions=16, n_embd=32, n_layer=2, n_head=4))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(100, (64, 16))]
settings = {"max_steps": 12, "per_device_train_batch_size": 2, "learning_rate": 1e-3, "adam_epsilon": 1e-4}
placement = {"fp16": True} if has_gpu else {"use_cpu": True, "ddp_backend": "gloo"}
arguments = TrainingArguments(folder, save_strategy="no", logging_steps=2, disable_tqdm=True, **settings, **placement)
with ExitStack() as patches:
    plan_for_a_slow_link(slice_bytes=2**14)
    deferred, every = count_updates(patches)
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()
torch.save({name: tensor.cpu() for name, tensor in model.state_dict().items()}, folder / f"weights{rank}.pt")
losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
(folder / f"facts{rank}.json").write_text(
    json.dumps({"losses": losses, "deferred": sum(deferred) / max(1, sum(every))})
)
