"""Peak memory of `build` on a random bf16 checkpoint with Qwen3-1.7B's shapes: `python -m benchmarks.large FOLDER`."""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
import transformers
from safetensors.torch import save_file

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARD_BYTES = 10**9


def write_checkpoint(folder, layers):
    config = transformers.Qwen3Config(
        vocab_size=151_936,
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40_960,
        tie_word_embeddings=True,
        architectures=["Qwen3ForCausalLM"],
    )
    with torch.device("meta"):
        shapes = {name: item.shape for name, item in transformers.Qwen3ForCausalLM(config).named_parameters()}
    shards = [[]]
    for name in shapes:
        if sum(2 * shapes[other].numel() for other in shards[-1]) > SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    places = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {n: torch.ones(shapes[n]) if len(shapes[n]) == 1 else torch.randn(shapes[n]) * 0.02 for n in names}
        save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / file, {"format": "pt"})
        places |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def watched(*arguments):
    """The seconds that the command took, and the most bytes that it and its children held together."""
    began, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "onnxpress", *map(str, arguments)])
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(item.memory_info().rss for item in (process, *process.children(recursive=True))))
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - began, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="needs about 7 GB; the checkpoint is kept for the next run")
    parser.add_argument("--layers", type=int, default=28)
    options = parser.parse_args()
    checkpoint, bundle = options.folder / f"qwen3-{options.layers}", options.folder / "bundle"
    if not (checkpoint / "model.safetensors.index.json").exists():
        write_checkpoint(checkpoint, options.layers)
    ranking = ("--task", "text-ranking", "--prompt", "qwen3-reranker")
    seconds, peak = watched(
        "build", checkpoint, "-o", bundle, *ranking, "--precision", "int8-weights,int4", "--no-verify"
    )
    for precision in ("int8-weights", "int4"):
        watched("run", bundle, "--precision", precision, "--query", "Where is Paris?", "Paris is in France.")
    print(f"build: {seconds:.0f} s, peak {peak / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
