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
    config = {"max_position_embeddings": 48, **config}
    settings = transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.1, **SIZES, **config)
    getattr(transformers, head)(settings).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return folder


CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_byte_tokenizer(folder, padding_side="right"):
    """Every byte is a token, and so are "yes", "Yes" and "no". Returns the number of tokens."""
    import tokenizers
    import transformers

    merges = [("e", "s"), ("y", "es"), ("Y", "es"), ("n", "o")]
    words = ["<|end|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({word: index for index, word in enumerate(words)}, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|end|>", "<|im_start|>", "<|im_end|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|end|>", padding_side=padding_side, chat_template=CHAT
    )
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def save_decoder(folder, family="qwen3", dtype="float32", shard="1GB", **config):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {**SIZES, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1}
    ids = {"vocab_size": save_byte_tokenizer(folder), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    defaults = {"max_position_embeddings": 400, "tie_word_embeddings": True, **sizes, **ids}
    settings = transformers.AutoConfig.for_model(family, **(defaults | config))
    model = transformers.AutoModelForCausalLM.from_config(settings)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    return folder


def save_t5(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(
        vocab_size=save_byte_tokenizer(folder), decoder_start_token_id=0, eos_token_id=1, **sizes
    )
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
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


def chain_data(count=32, width=64):
    """Inputs that count as real for `random_chain`. Without some, a lossy file is "not checked"."""
    return feeds(np.random.default_rng(1).standard_normal((count, width)))


def save_chain_data(path):
    np.savez(path, x=np.concatenate([feed["x"] for feed in chain_data()]))
    return path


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
