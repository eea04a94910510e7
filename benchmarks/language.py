"""Trains a language model under AdamW with each kind of compression, and compares the final loss with DDP's.

    paceline launch --launcher local -n 4 python benchmarks/language.py language.jsonl
    python benchmarks/language.py language.jsonl --report --chart docs/compression.png

The model is a GPT-2 of half a million weights, or with --pretrained distilgpt2, which is downloaded. The text is
Webster's dictionary, from Debian's dict-gcide. Each finished run is a line of the results file, and is not run again.
"""

import argparse
import gzip
import itertools
import json
from pathlib import Path
from statistics import mean

import torch
import torch.distributed as dist
import transformers
from matplotlib.figure import Figure
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

import paceline

PRETRAINED = "distilbert/distilgpt2"
ENTRANTS = ["ddp", "bf16", "int8", "int4", "2bit", "lowrank:32", "lowrank", "lowrank:128", "powersgd:4", "powersgd:16"]
WINDOW, VOCABULARY, HELD_OUT_WINDOWS = 64, 1024, 256


def read_windows(text_file, *, pretrained):
    """Shuffled windows of tokens. A new model knows only the most common tokens, and one that stands for all others."""
    with gzip.open(text_file, "rt", encoding="latin-1") as file:
        lines = [" " + " ".join(line.split()) for line in file.readlines(200_000 if pretrained else 4_000_000)]
    encoded = transformers.AutoTokenizer.from_pretrained(PRETRAINED)(lines).input_ids
    tokens = torch.tensor(list(itertools.chain.from_iterable(encoded)))
    if not pretrained:
        tokens = tokens.bincount().argsort(descending=True, stable=True).argsort()[tokens].clamp(max=VOCABULARY - 1)
    windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]


def make_model(*, pretrained):
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    if pretrained:
        return transformers.GPT2LMHeadModel.from_pretrained(PRETRAINED, **no_dropout).train()
    sizes = {"vocab_size": VOCABULARY, "n_positions": WINDOW, "n_embd": 128, "n_layer": 2, "n_head": 4}
    no_special_tokens = {"bos_token_id": None, "eos_token_id": None}
    config = transformers.GPT2Config(**sizes, **no_dropout, **no_special_tokens, activation_function="gelu")
    return transformers.GPT2LMHeadModel(config)


def distribute(entrant, model):
    name, _, number = entrant.partition(":")
    if name not in ("ddp", "powersgd"):
        ratio = float(number) if number else None
        return paceline.DistributedDataParallel(model, compression=name, compression_ratio=ratio)
    # The hook starts collectives from callbacks, and on Gloo only a single bucket keeps them in order.
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=4096)
    if name == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=int(number), start_powerSGD_iter=2)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return wrapped


def written_bytes():
    """What this process has sent, with Gloo's headers but not TCP's."""
    paceline.synchronize()
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


def train(entrant, seed, windows, args):
    """The loss on held-out text, and the bytes that the workers send in a step once it has warmed up."""
    torch.manual_seed(seed)
    rank, workers, model = dist.get_rank(), dist.get_world_size(), make_model(pretrained=args.pretrained)
    steps, batch, rate, held_out = (24, 2, 5e-5, 32) if args.pretrained else (400, 8, 2e-3, HELD_OUT_WINDOWS)
    steps = args.steps or steps
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.98), fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    wrapped = distribute(entrant, model)
    order = held_out + torch.randperm(len(windows) - held_out)[: steps * workers * batch].view(steps, workers, batch)
    for step, tokens in enumerate(windows[order[:, rank]]):
        if step == steps // 2:
            before = written_bytes()
        optimizer.zero_grad()
        wrapped(tokens, labels=tokens).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    step_bytes, own = (written_bytes() - before) / (steps - steps // 2), windows[rank:held_out:workers]
    with torch.no_grad():
        totals = torch.tensor([model(own, labels=own).loss / workers, step_bytes])
    dist.all_reduce(totals)
    return dict(zip(["loss", "bytes"], totals.tolist(), strict=True))


def read_results(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run_missing(args):
    job, windows = paceline.init("cpu"), read_windows(args.text, pretrained=args.pretrained)
    done = [{(run["seed"], run["entrant"]) for run in read_results(args.results)}]
    dist.broadcast_object_list(done)
    for seed, entrant in itertools.product(args.seeds, args.entrants):
        if (seed, entrant) not in done[0]:
            run = {"entrant": entrant, "seed": seed} | train(entrant, seed, windows, args)
            if job.rank == 0:
                with args.results.open("a") as results:
                    print(json.dumps(run), file=results)
                print(run, flush=True)


def compare(runs):
    """For each entrant, how many times fewer bytes it sends than DDP, and each seed's loss in percent above DDP's."""
    ddp = {run["seed"]: run for run in runs if run["entrant"] == "ddp"}
    table = {}
    for entrant in dict.fromkeys(run["entrant"] for run in runs):
        pairs = [(run, ddp[run["seed"]]) for run in runs if run["entrant"] == entrant and run["seed"] in ddp]
        ratio = mean(exact["bytes"] / run["bytes"] for run, exact in pairs)
        table[entrant] = ratio, [100 * (run["loss"] / exact["loss"] - 1) for run, exact in pairs]
    return table


def draw(table, path):
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    families = {"lowrank": "paceline, lowrank:RATIO", "powersgd": "DDP, powersgd:RANK"}
    lines = {}
    for entrant, (ratio, percents) in sorted(table.items(), key=lambda item: item[1][0]):
        lines.setdefault(families.get(entrant.partition(":")[0], "paceline's codecs"), []).append(
            (ratio, mean(percents))
        )
        axes.annotate(entrant, (ratio, mean(percents)), (0, 7), textcoords="offset points", ha="center", fontsize=8)
    for label, points in lines.items():
        axes.plot(*zip(*points, strict=True), "o-", label=label)
    axes.set(xscale="log", xlabel="Times fewer bytes than DDP", ylabel="Final loss above DDP's (%)")
    axes.set_xticks(ticks := [1, 2, 4, 8, 16, 32, 64], labels=map(str, ticks))
    axes.margins(0.08, 0.1)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--report", action="store_true", help="only print the results")
    parser.add_argument("--chart", type=Path, help="with --report, also draw them in this file")
    parser.add_argument("--pretrained", action="store_true", help="fine-tune distilgpt2 for a few steps")
    parser.add_argument("--steps", type=int, help="in place of 400, or of 24 with --pretrained")
    parser.add_argument("--entrants", nargs="+", default=ENTRANTS, help="lowrank:RATIO and powersgd:RANK take a number")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--text", type=Path, default=Path("/usr/share/dictd/gcide.dict.dz"))
    args = parser.parse_args()
    if not args.report:
        run_missing(args)
    else:
        table = compare(read_results(args.results))
        for entrant, (ratio, percents) in table.items():
            each = ", ".join(f"{percent:+.2f}" for percent in percents)
            print(f"{entrant:13} {ratio:6.1f} times fewer bytes, loss {mean(percents):+.2f}% ({each})")
        if args.chart:
            draw(table, args.chart)
