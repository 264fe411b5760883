"""Variations on the files of a tiny Llama."""

import json

import numpy as np
from safetensors.numpy import load, save

NAME = "some/model"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def encoded(value):
    return json.dumps(value).encode()


def without(files, *names):
    return {name: data for name, data in files.items() if name not in names}


def configured(files, **changes):
    return {**files, "config.json": encoded({**json.loads(files["config.json"]), **changes})}


def sharded(files, *shards):
    tensors = load(files[WEIGHTS])
    places = {name: shards[index % len(shards)] for index, name in enumerate(tensors)}
    parts = {shard: save({name: tensors[name] for name in tensors if places[name] == shard}) for shard in shards}
    return {**without(files, WEIGHTS), **parts, INDEX: encoded({"weight_map": places})}


def embedding(files, dense="2_Dense"):
    """With first-token pooling and a dense layer, neither of which a loader would guess."""
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Dense": dense}
    return {
        **files,
        "modules.json": encoded([{"type": f"models.{kind}", "path": path} for kind, path in modules.items()]),
        "1_Pooling/config.json": encoded({"pooling_mode": "cls"}),
        f"{dense}/config.json": encoded({"out_features": 5, "bias": False}),
        f"{dense}/{WEIGHTS}": save({"linear.weight": np.ones((5, 72), np.float32)}),
    }
