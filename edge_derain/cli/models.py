"""`models`: list the shipped weights."""

import argparse

from edge_derain.api.defaults import DEFAULT_MODELS
from edge_derain.checkpoints.shipped import list_shipped_models
from edge_derain.runtime.commands.program import Commands


def register(commands: Commands) -> None:
    commands.add("models", execute, "list the models that come with edge-derain", "")


def execute(options: argparse.Namespace) -> None:
    from edge_derain.checkpoints.checkpoint import load_model

    for name in list_shipped_models():
        checkpoint = load_model(name)
        parameters = sum(weight.size for weight in checkpoint.weights.values())
        default = " (in the default bundle)" if name in DEFAULT_MODELS else ""
        print(f"{name}{default}: {parameters / 1e6:.2f}M parameters")
        for terms in checkpoint.get_data_terms():
            print(f"  {terms}")
