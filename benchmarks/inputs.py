"""The benchmarks' models and rows. With no network, stand-ins of the same shape take their place."""

import os
import shutil
from pathlib import Path

from kit import tiny

import tunecast
from tunecast.config.load import load_config
from tunecast.sources import models, tables
from tunecast.store.artifacts import Store

CONFIGS = Path(__file__).parents[1] / "configs"
SHAPES = {"135M": (576, 1536, 30, 9, 3), "1.7B": (2048, 8192, 24, 32, 32)}


def from_hub(name):
    return models.find(name, Store()).weights(fetch=True).path


def hybrid(folder):
    """Qwen3.5's layers with random weights, three recurrent to one of attention, under SmolLM2's tokenizer."""
    source = models.find("HuggingFaceTB/SmolLM2-135M-Instruct", Store()).folder
    shutil.copytree(source, folder / "hybrid", ignore=lambda _, names: [each for each in names if "token" not in each])
    shape = {"hidden_size": 768, "intermediate_size": 2688, "num_hidden_layers": 12, "tie_word_embeddings": True}
    shape |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 256, "initializer_range": 0.02}
    shape |= {"linear_num_key_heads": 12, "linear_num_value_heads": 12}
    return tiny.write_model(folder / "hybrid", "qwen3_5_text", vocab_size=49152, **shape)


def model(size, folder):
    try:
        return from_hub(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    except tunecast.TunecastError as error:
        print(f"{error}\nUsing random weights of the same shape.")
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    shape = dict(zip(names, SHAPES[size], strict=True))
    return tiny.write_model(folder / size, vocab_size=49152, tie_word_embeddings=True, **shape)


def rows(name="banking77.yaml"):
    """A config and its overrides: Banking77, from the folder in BANKING77 or from its public address."""
    config, local = CONFIGS / name, os.environ.get("BANKING77")
    if local:
        return config, [f"data.train={local}/train.csv", f"data.eval={local}/test.csv"]
    try:
        tables.resolve(load_config(config).data.train, "train", Store(), fetch=True)
    except tunecast.TunecastError as error:
        print(f"{error}\nUsing the demo's rows.")
        return CONFIGS / "demo.yaml", []
    return config, []
