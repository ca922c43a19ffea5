"""A tiny model that pruning can shrink, and rows for it."""

import string

import numpy as np
import transformers
from tiny_models import save_bert


def texts(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(list(string.ascii_lowercase), random.integers(4, 9))) for _ in range(count)]


def with_spare_parts(folder, head, **config):
    """Two thirds of the neurons and one of the two heads hardly reach the answer."""
    model = getattr(transformers, head).from_pretrained(save_bert(folder, head, **config))
    for layer in model.bert.encoder.layer:
        layer.output.dense.weight.data[:, 32:] *= 0.002
        layer.attention.output.dense.weight.data[:, 32:] *= 0.002
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(texts(200), padding=True, return_tensors="pt")
    model.classifier.bias.data -= model(**tokens).logits.flatten(0, -2).mean(0).detach()  # so that every class occurs
    model.save_pretrained(folder)
    return folder
