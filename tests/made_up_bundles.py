"""A bundle for each kind of input, written by hand around a graph of a few nodes, and varied calls to each."""

import gc
import json
import random
import string
import sys

import numpy as np
import onnx
import psutil
import tokenizers
from PIL import Image

import onnxpress
from onnxpress.runtime.manifest import Manifest, ModelEntry, hash_files, write_manifest
from onnxpress.runtime.processors.tokenization import TextSettings

LETTERS = ["[UNK]", *string.ascii_lowercase]
_WORDS = "e = Gather(table, input_ids) words = ReduceMean<axes=[1], keepdims=0>(e)"
_COLOURS = "c = ReduceMean<axes=[2,3], keepdims=0>(pixel_values) image_embeds = MatMul(c, colours)"
_IDS, _PIXELS = "int64[b,n] input_ids", "float[i,3,8,8] pixel_values"
# ONNX Runtime's plan for a shape has an entry for each value, so it takes many for such plans to show.
_LAYERS = " ".join(f"h{layer + 1} = Softsign(h{layer})" for layer in range(48))
_GRAPHS = {
    "text": ("text-classification", f"({_IDS}) => (float[b,2] logits) {{ {_WORDS} logits = MatMul(words, two) }}"),
    "pair": ("text-ranking", f"({_IDS}) => (float[b,1] logits) {{ {_WORDS} logits = MatMul(words, one) }}"),
    "image": ("image-feature-extraction", f"({_PIXELS}) => (float[i,27] image_embeds) {{ {_COLOURS} }}"),
    "zero-shot": (
        "zero-shot-image-classification",
        f"""({_IDS}, {_PIXELS}) => (float[i,b] logits_per_image)
        {{ {_WORDS} {_COLOURS} logits_per_image = Gemm<transB=1>(image_embeds, words) }}""",
    ),
    "audio": (
        "automatic-speech-recognition",
        f"""(float[b,n] input_values) => (float[b,4,27] logits) <int64[1] last = {{2}}, int64[4] first = {{0,1,2,3}}>
        {{ h0 = Unsqueeze(input_values, last) {_LAYERS} f = Gather<axis=1>(h48, first) logits = MatMul(f, row) }}""",
    ),
    "generation": (
        "text-generation",
        f"""({_IDS}, float[b,p,27] "past_key_values.0.key") => (float[b,1,27] logits, float[b,t,27] "present.0.key")
        {{ e = Gather(table, input_ids) "present.0.key" = Concat<axis=1>("past_key_values.0.key", e)
        logits = ReduceMean<axes=[1]>("present.0.key") }}""",
    ),
}
_SHAPES = {"table": (27, 27), "two": (27, 2), "one": (27, 1), "colours": (3, 27), "row": (1, 27)}
KINDS = tuple(_GRAPHS)


def save_bundle(folder, kind):
    task, graph = _GRAPHS[kind]
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> g {graph}')
    for name in sorted(_SHAPES.keys() & {name for node in model.graph.node for name in node.input}):
        values = np.random.default_rng(0).standard_normal(_SHAPES[name], np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    (folder / "onnx").mkdir(parents=True)
    onnx.save(model, folder / "onnx/model.onnx")
    files = {"config.json": {"id2label": {"0": "no"} if kind == "pair" else {"0": "no", "1": "yes"}}}
    if kind in ("image", "zero-shot", "audio"):
        sizes = {"image_processor_type": "ViTImageProcessor", "do_resize": True, "size": {"height": 8, "width": 8}}
        files["preprocessor_config.json"] = {"sampling_rate": 4000} if kind == "audio" else sizes
    if kind != "image":
        vocabulary = {letter: index for index, letter in enumerate(LETTERS)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="[UNK]"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        files["tokenizer.json"] = json.loads(tokenizer.to_str())
    if kind == "generation":
        files["generation_config.json"] = {"eos_token_id": 0}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1))
    text = None if kind in ("image", "audio") else TextSettings(64 if kind == "generation" else 32, model_max_length=64)
    models = {"fp32": ModelEntry("onnx/model.onnx", 0, None, True)}
    write_manifest(folder, Manifest(kind, None, task, text, hash_files(folder), "cpu", models))
    return folder


def call(model, kind, number):
    """Each number gives other words, sizes and lengths. Lengths fall, so no later call needs more room to work in."""
    chance = random.Random(number)

    def words():
        return "".join(chance.choices(string.ascii_lowercase + "    ", k=chance.randint(4, 40))) + "z"

    def picture():
        return Image.new("RGB", (chance.randint(8, 30), chance.randint(8, 30)), chance.randrange(1 << 24))

    if kind == "audio":
        waveform = np.random.default_rng(number).standard_normal(5_000 - number, np.float32)
        return model({"array": waveform, "sampling_rate": 4000})
    if kind in ("image", "zero-shot"):
        return model(picture(), labels=[words(), words() + "s"] if kind == "zero-shot" else None)
    options = {"pair": {"query": words()}, "generation": {"max_new_tokens": 3}}.get(kind, {})
    return model([words() for _ in range(chance.randint(1, 2))], **options)


def measure_growth(bundle, kind, calls, results):
    """Sends the resident bytes and the Python objects that `calls` calls add, once the model has warmed up."""

    def held():
        gc.collect()
        sys._clear_type_cache()  # it is bounded, but slow to fill
        return np.array([psutil.Process().memory_info().rss, sys.getallocatedblocks()])

    gc.freeze()
    model, warm_up = onnxpress.load(bundle, threads=1), calls // 20
    for number in range(warm_up + calls):
        if number == warm_up:
            before = held()
        call(model, kind, number)
    results.put(held() - before)
