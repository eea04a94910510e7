"""What the training scripts share. None of them knows of paceline, except to share a checkpoint."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

RANK = int(os.environ["RANK"])
RESULTS, SCRATCH = map(Path, sys.argv[1:3])  # The first is on a shared disk, and each host has its own second.
RESUMES = sys.argv[3:] == ["resume"]
VOCABULARY, LENGTH, WIDTH = 500, 16, 128


def draw_tokens(count):
    return torch.randint(VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(count))


def keep(name, model, *numbers):
    weights = {key: value.detach().clone() for key, value in model.state_dict().items()}
    torch.save({"weights": weights, "numbers": list(map(float, numbers))}, RESULTS / f"{name}.{RANK}.pt")


class TinyGPT(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(RANK)
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.1, batch_first=True, norm_first=True) for _ in range(3)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places(torch.arange(LENGTH))
        for block in self.blocks:
            x = block(x, nn.Transformer.generate_square_subsequent_mask(LENGTH), is_causal=True)
        return nn.functional.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def make_adamw(parameters):
    # With the default eps, Adam turns the rounding of a gradient that should be zero into a full step.
    return torch.optim.AdamW(parameters, 1e-3, eps=1e-4)
