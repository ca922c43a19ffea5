"""Write the bundles that the current format version lacks: python tests/promises/write_bundles.py

The models are random. Beside each bundle go a call and what it returned, which every later version must return too.
"""

import contextlib
import dataclasses
import json
import shutil
import sys
import tempfile
from pathlib import Path

import onnxpress
from onnxpress.runtime.manifest import FORMAT_VERSION

sys.path.insert(0, str(Path(__file__).parents[1]))
import tiny_kinds
import tiny_models
import tiny_pruning
import tiny_senses

SOUND = {"array": [(step * step % 41 - 20) / 20 for step in range(500)], "sampling_rate": 4000}
EXACT = {"precision": "fp32"}  # in int8, another processor might choose another token
CASES = {
    "classifier": (
        lambda folder: tiny_models.save_bert(folder, "BertForSequenceClassification", num_labels=3),
        {"target": "web", "precision": "int8,int4", "labels": "low,mid,high"},
        {"inputs": ["the good film", "bad"]},
    ),
    "generator": (tiny_models.save_decoder, {}, {"inputs": ["yes"], "chat": True, "max_new_tokens": 3}),
    "ranker": (
        tiny_models.save_decoder,
        {"prompt": "zerank"},
        {"inputs": ["a document", "another"], "query": "which?"},
    ),
    "images": (tiny_models.save_vit, {}, {"inputs": ["images/reference/0.png"]}),
    "arrays": (
        lambda folder: tiny_models.random_chain(folder / "chain.onnx"),
        {"data": tiny_models.chain_data()},
        {"inputs": [{"x": [[0.5] * 64]}]},
    ),
    "zero-shot": (
        lambda folder: tiny_senses.save_towers(folder, "CLIP"),
        {"task": "zero-shot-image-classification", "labels": "good,bad"},
        {"inputs": ["images/reference/0.png"], "labels": ["film", "the film"]},
    ),
    "embedder": (
        tiny_models.save_bert,
        {"prompts": {"query": "the film ? "}},
        {"inputs": ["good"], "prompt_name": "query"},
    ),
    "tagger": (
        lambda folder: tiny_models.save_bert(folder, "BertForTokenClassification", id2label={0: "O", 1: "B-X"}),
        EXACT,
        {"inputs": ["the good film , " * 15]},
    ),
    "translator": (tiny_models.save_t5, EXACT, {"inputs": ["yes"], "max_new_tokens": 3}),
    "speller": (tiny_senses.save_wav2vec2, EXACT, {"inputs": [SOUND]}),
    "transcriber": (tiny_senses.save_whisper, EXACT, {"inputs": [SOUND], "max_new_tokens": 3}),
    "entailment": (tiny_kinds.save_nli, EXACT, {"inputs": ["the good film"], "labels": ["good", "bad"]}),
    "sparse": (lambda folder: tiny_kinds.save_sparse(folder, max_active_dims=8), EXACT, {"inputs": ["the good film"]}),
    "multi-vector": (tiny_kinds.save_multi_vector, EXACT, {"inputs": ["the good film"], "prompt_name": "query"}),
    "detector": (tiny_kinds.save_detector, EXACT, {"inputs": ["images/reference/0.png"], "threshold": 0.1}),
    "captioner": (tiny_kinds.save_image_reader, EXACT, {"inputs": ["images/reference/0.png"], "max_new_tokens": 3}),
    "pruned": (
        lambda folder: tiny_pruning.with_spare_parts(folder, "BertForSequenceClassification"),
        {"prune": True, "data": tiny_pruning.texts(1100), "samples": None, "min_agreement": 0.9},
        {"inputs": tiny_pruning.texts(3, seed=1)},
    ),
    "trimmed": (
        tiny_models.save_bert,
        {"trim_vocabulary": True, "data": tiny_pruning.texts(16)},
        {"inputs": ["the good film", "жизнь"]},
    ),
}


def main():
    kept = Path(__file__).absolute().parent / f"bundles/format-{FORMAT_VERSION}"
    kept.mkdir(parents=True, exist_ok=True)
    tiny_models.SIZES["num_hidden_layers"] = 1
    for name, (save, options, call) in CASES.items():
        if (kept / name).exists():
            continue
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # so that no path is recorded
            onnxpress.build(save(Path("tiny")), name, **({"samples": 16, "min_agreement": 0} | options))
            shutil.copytree(name, kept / name)
        with contextlib.chdir(kept):
            predictions = [dataclasses.asdict(item) for item in onnxpress.run(name, **call)]
        (kept / f"{name}.json").write_text(json.dumps({"call": call, "predictions": predictions}) + "\n")


if __name__ == "__main__":
    main()
