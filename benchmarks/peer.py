"""Stock mlx-lm, built from a config.json by its own loader, with pagefit's random weights."""

from pathlib import Path

from pagefit.backend import prepare

prepare()

import mlx.nn as nn
from mlx_lm.utils import load_model

from pagefit.models.checkpoint import open_checkpoint
from pagefit.models.loader import open_layers


def stock_model(folder: str) -> nn.Module:
    ours, unread = open_layers(open_checkpoint(folder, weights=False), random_weights=True)
    unread.read()
    model, _ = load_model(Path(folder), lazy=True, strict=False)
    return model.update(ours.parameters())
