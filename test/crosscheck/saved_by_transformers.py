"""Tiny random models as transformers itself saves them, and what it makes of a folder."""

import json

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from program import answer

VOCAB, CONTEXT, BATCH = 97, 24, 3
SIZES = {"num_hidden_layers": 2, "hidden_size": 48, "num_attention_heads": 4, "max_position_embeddings": 64}
LLAMA_SIZES = {"intermediate_size": 72, "num_key_value_heads": 2}
IDS = np.random.default_rng(0).integers(VOCAB, size=2000)


def random_model(model_type, **options):
    """Every parameter is random, so that a bias or a norm's weight that is left out shows."""
    sizes = SIZES | ({} if model_type == "gpt2" else LLAMA_SIZES)
    tokens = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | tokens | options))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float(("norm" in name or "ln_" in name) and "weight" in name), 0.15)
    return model.eval()


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def edit_config(folder, **changes):
    """A value of ... removes its key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))


def token_file(folder):
    IDS.astype(np.uint16).tofile(folder / "ids.bin")
    return ["--data", folder / "ids.bin", "--data-format", "uint16", "--context", CONTEXT]


def loss_of(model, first=0, rows=(len(IDS) - 1) // CONTEXT):
    """The mean loss of windows that follow each other, which is how `eval` and a sequential run read."""
    ids = torch.tensor(IDS[first * CONTEXT : (first + rows) * CONTEXT + 1])
    logits = model(ids[:-1].view(rows, CONTEXT)).logits
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), ids[1:])


def our_loss(folder, *flags):
    return answer("eval", "--model", folder, *token_file(folder.parent), *flags)["loss"]
