"""Race onnxpress against PyTorch, ONNX Runtime's quantizer, OpenVINO and CTranslate2, and measure streaming.

Prints Markdown. Run it on an idle machine. It needs `pip install openvino nncf ctranslate2`; then
uninstall openvino-telemetry.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from benchmarks import chart, streaming, tables

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "facebook/dinov2-small",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="Hub ids or folders (default: four small ones)")
    parser.add_argument("--data", type=Path, help="samples that suit every model named (default: the built-in ones)")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3, help="each call's fastest of this many counts")
    parser.add_argument("--gigabytes", type=float, default=2.5, help="the size of the model to stream")
    parser.add_argument("--only", choices=["race", "streaming"])
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the race in")
    parser.add_argument("--work", type=Path, help="keep the built files in this folder, and reuse them")
    arguments = parser.parse_args()

    print(tables.machine())
    with tempfile.TemporaryDirectory(prefix="onnxpress-benchmarks-") as scratch:
        work = arguments.work or Path(scratch)
        if arguments.only != "race":  # first, while this process is small
            print(tables.streaming(streaming.measure(work, arguments.gigabytes)), flush=True)
        if arguments.only != "streaming":
            from benchmarks.race import race

            races = [
                race(model, arguments.data, work, arguments.threads, arguments.rounds) for model in arguments.models
            ]
            print(tables.races(races))
            if arguments.chart:
                arguments.chart.write_text(chart.draw(races), encoding="utf-8")


main()
