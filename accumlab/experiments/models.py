"""The small models of the bundled tasks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accumlab.experiments.data import VOCABULARY


def mlp(width: int = 64, depth: int = 2, *, batchnorm: bool = False) -> nn.Sequential:
    """Return a digit classifier with `depth` hidden layers of `width` units, each with BatchNorm if `batchnorm`.

    >>> models.mlp(width=16, depth=1)(torch.zeros(5, 64)).shape
    torch.Size([5, 10])
    """
    layers: list[nn.Module] = []
    for inputs in [64] + [width] * (depth - 1):
        layers += [nn.Linear(inputs, width), *([nn.BatchNorm1d(width)] if batchnorm else []), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def segmenter(width: int = 16, depth: int = 2) -> nn.Sequential:
    """Return a network with `depth` hidden convolutions of `width` channels, which gives one logit for each pixel.

    >>> models.segmenter(width=4, depth=1)(torch.zeros(5, 1, 8, 8)).shape
    torch.Size([5, 1, 8, 8])
    """
    layers: list[nn.Module] = []
    for inputs in [1] + [width] * (depth - 1):
        layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(width, 1, 1))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = next(width // size for size in (64, 32, 16, 8, 4, 2, 1) if width % size == 0)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        hidden = 4 * width
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, x: Tensor) -> Tensor:
        projections = self.project(x).chunk(3, 2)
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in projections)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """A causal language model with `depth` blocks of `width` numbers a token.

    It takes up to `context` tokens a sample, out of `vocabulary` different ones, and gives logits for each next token.

    >>> models.Transformer(width=8, depth=1)(torch.zeros(5, 20, dtype=torch.long)).shape
    torch.Size([5, 20, 128])
    """

    def __init__(self, width: int = 32, depth: int = 2, context: int = 128, vocabulary: int = VOCABULARY) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.head(self.blocks(self.tokens(tokens) + self.positions(positions)))
