"""Tiny random checkpoints and ONNX files, and a way to call the command in this process."""

import json
import string
import sys
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

from onnxpress.cli import main

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PIECES = list(string.ascii_lowercase + string.digits)
WORDS = [*SPECIAL, *PIECES, *(f"##{piece}" for piece in PIECES), "the", "good", "bad", "film", ".", ",", "?"]
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}


def save_bert(folder, head="BertModel", **config):
    import torch
    import transformers

    torch.manual_seed(0)
    settings = transformers.BertConfig(
        vocab_size=len(WORDS), max_position_embeddings=48, initializer_range=0.1, **SIZES, **config
    )
    getattr(transformers, head)(settings).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return folder


def save_vit(folder, head="ViTModel", **config):
    import torch
    import transformers

    torch.manual_seed(0)
    settings = transformers.ViTConfig(image_size=32, patch_size=8, initializer_range=0.1, **SIZES, **config)
    getattr(transformers, head)(settings).save_pretrained(folder)
    save_image_processor(folder)
    return folder


def save_image_processor(folder):
    config = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(config))


def save_chain(path, weights):
    """y = relu(... relu(x @ w0) ...) @ wN, as an ONNX file."""
    steps, value = [], "x"
    for index in range(len(weights) - 1):
        steps.append(f"m{index} = MatMul({value}, w{index}) r{index} = Relu(m{index})")
        value = f"r{index}"
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21]>
        g (float[batch,{len(weights[0])}] x) => (float[batch,{weights[-1].shape[1]}] y)
        {{ {" ".join(steps)} y = MatMul({value}, w{len(weights) - 1}) }}"""
    )
    for index, weight in enumerate(weights):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), f"w{index}"))
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path)
    return path


def random_chain(path, layers=3, width=64):
    return save_chain(path, np.random.default_rng(0).standard_normal((layers, width, width)) / np.sqrt(width))


def feeds(rows):
    return [{"x": row[None].astype(np.float32)} for row in rows]


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@dataclass
class Finished:
    status: int
    out: str
    err: str


def command(capsys, *words):
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "argv", ["onnxpress", *map(str, words)])
        main()
    return Finished(stop.value.code or 0, *capsys.readouterr())
