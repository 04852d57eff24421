"""The benchmarks' models and rows. With no network, stand-ins of the same shape take their place."""

import os
from pathlib import Path

from kit import tiny

import tunecast
from tunecast.config.load import load_config
from tunecast.sources import models, tables
from tunecast.store.artifacts import Store

CONFIGS = Path(__file__).parents[1] / "configs"
SHAPES = {"135M": (576, 1536, 30, 9, 3), "1.7B": (2048, 8192, 24, 32, 32)}


def model(size, folder):
    try:
        found = models.find(f"HuggingFaceTB/SmolLM2-{size}-Instruct", Store())
        return found.weights(fetch=True).path
    except tunecast.TunecastError as error:
        print(f"{error}\nUsing random weights of the same shape.")
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    shape = dict(zip(names, SHAPES[size], strict=True))
    return tiny.write_model(folder / size, vocab_size=49152, tie_word_embeddings=True, **shape)


def rows():
    """A config and its overrides: Banking77, from the folder in BANKING77 or from its public address."""
    config, local = CONFIGS / "banking77.yaml", os.environ.get("BANKING77")
    if local:
        return config, [f"data.train={local}/train.csv", f"data.eval={local}/test.csv"]
    try:
        tables.resolve(load_config(config).data.train, "train", Store(), fetch=True)
    except tunecast.TunecastError as error:
        print(f"{error}\nUsing the demo's rows.")
        return CONFIGS / "demo.yaml", []
    return config, []
