"""Fine-tunes distilgpt2 on Python's own manual with Hugging Face's Trainer. It knows nothing of paceline."""

import argparse
import json
import tempfile
import time
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--batch", type=int, required=True)
parser.add_argument("--length", type=int, default=64)
parser.add_argument("--time-compute", action="store_true", help="also time forward and backward")
args = parser.parse_args()

tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)("".join(topics.values()), verbose=False).input_ids)
rows = [{"input_ids": row, "labels": row} for row in tokens.split(args.length)[:-1]]
step_ends, backward_ends, step_starts = [], [], []


class Clock(TrainerCallback):
    def on_step_begin(self, *_args, **_kwargs):
        step_starts.append(time.perf_counter())

    def on_step_end(self, *_args, **_kwargs):
        step_ends.append(time.perf_counter())


model = AutoModelForCausalLM.from_pretrained(args.model)
if args.time_compute:  # The first layer's gradient is the last that backward computes.
    model.get_input_embeddings().weight.register_hook(lambda _: backward_ends.append(time.perf_counter()))
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=rows[32:], eval_dataset=rows[:32], callbacks=[Clock()])
    trainer.train()
    figures = {
        "losses": [log["loss"] for log in trainer.state.log_history if "loss" in log],
        "held_out_loss": trainer.evaluate()["eval_loss"],
        "step_ends": step_ends,
        "compute_seconds": [end - start for start, end in zip(step_starts, backward_ends, strict=args.time_compute)],
        "gradient_bytes": sum(parameter.nbytes for parameter in model.parameters()),
    }
if trainer.is_world_process_zero():
    print("figures", json.dumps(figures))
