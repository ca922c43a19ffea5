"""Race fp32, our fp16 and ONNX Runtime's own fp16 conversion of a BERT with random weights. It downloads nothing.

python -m benchmarks.gpu --provider webgpu
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
import transformers

import onnxpress
from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.dummy_inputs import Case, make_feed
from onnxpress.evaluation.timing import take_turns, timed
from onnxpress.export.opening import open_source
from onnxpress.export.source import SourceOptions
from onnxpress.figures import decibels
from onnxpress.graph.ports import input_specs
from onnxpress.graph.reading import read_model
from onnxpress.runtime.session import Session
from onnxpress.runtime.tensors import sqnr

_HEAD_WIDTH, _WORDS = 64, 30522
_PLAIN = "plain fp32"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--provider", default="webgpu")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--shapes", default="1x32,8x128,32x128", help="batch size x length, parted by commas")
    parser.add_argument("--seconds", type=float, default=5, help="for each shape")
    options = parser.parse_args()
    shapes = [tuple(map(int, shape.split("x"))) for shape in options.shapes.split(",")]
    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.redirect_stdout(sys.stderr):
            files = _files(_random_bert(Path(scratch) / "bert", options.layers, options.width), Path(scratch))
        _race(files, options.provider, shapes, options.seconds)


def _random_bert(folder: Path, layers: int, width: int) -> Path:
    torch.manual_seed(0)
    heads = max(width // _HEAD_WIDTH, 1)
    config = transformers.BertConfig(
        vocab_size=_WORDS,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        intermediate_size=4 * width,
    )
    transformers.BertModel(config).save_pretrained(folder)
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    return folder


def _files(checkpoint: Path, folder: Path) -> dict[str, Path]:
    from onnxruntime.transformers.float16 import convert_float_to_float16  # after onnxpress has turned telemetry off

    plain, theirs = folder / "plain.onnx", folder / "theirs.onnx"
    ir.save(open_source(SourceOptions(str(checkpoint))).export().graph, plain)
    converted = ir.from_proto(convert_float_to_float16(onnx.load(plain), keep_io_types=True))
    converted.graph.sort()  # it appends its casts at the end
    ir.save(converted, theirs)
    built = onnxpress.build(checkpoint, folder / "out", target="gpu", precision="fp32,fp16", samples=8)
    ours = {f"onnxpress {file.precision}": built.bundle / file.path for file in built.files}
    return {_PLAIN: plain, "ONNX Runtime's fp16": theirs, **ours}


def _race(files: dict[str, Path], provider: str, shapes: list[tuple[int, ...]], seconds: float) -> None:
    inputs, reference = input_specs(read_model(files[_PLAIN]).model), Session(files[_PLAIN])
    sessions, trial = {}, make_feed(inputs, Case(2, 16, "right"))
    for name, path in files.items():
        try:
            session = Session(path, [provider])
            session(trial)
        except OnnxpressError as error:
            print(f"- {name} does not run: {error}")
            continue
        sessions[name] = session
        if provider.lower() != "cpu":
            left = Counter(node.operator for node in session.left_to_cpu()).most_common()
            print(f"- {name} leaves to the CPU: {', '.join(f'{count} {kind}' for kind, count in left) or 'nothing'}")
    if _PLAIN not in sessions:
        sys.exit(f"{provider} cannot run the baseline.")

    print(f"\n| shape | file | median | speed-up | against {_PLAIN} on the CPU |\n|---|---|---:|---:|---:|")
    for batch, length in shapes:
        feed = make_feed(inputs, Case(batch, length, "right" if batch > 1 else ""))
        expected = reference(feed)["sentence_embedding"]
        timers = [functools.partial(timed, functools.partial(session, feed)) for session in sessions.values()]
        medians = [float(np.median(times)) for times in take_turns(timers, seconds, min_rounds=5)]
        for (name, session), median in zip(sessions.items(), medians, strict=True):
            db = decibels(sqnr([expected], [session(feed)["sentence_embedding"]]))
            print(f"| {batch} x {length} | {name} | {median * 1e3:.2f} ms | {medians[0] / median:.2f}x | {db} |")


if __name__ == "__main__":
    main()
