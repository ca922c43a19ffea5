"""A sentiment classifier for a static web page: one int8 file, its tokenizer, and labels of your own.

    python examples/browser_sentiment.py site
    onnxpress serve site

The folder can then go to any file server as it is. Checking it takes Chromium and the extra "browser".
"""

import argparse
import sys

import onnxpress


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", help="the folder to write")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("--labels", default="Unhappy,Happy", help="a name for each class, in the model's order")
    given = parser.parse_args(arguments)

    # With the runtime inside the folder, the page asks nothing of any other server.
    built = onnxpress.build(given.model, given.output, target="web", labels=given.labels, vendor_runtime=True)
    (file,) = built.files
    print(f"{file.path}: {file.size / 1e6:.1f} MB, {file.fidelity.measure} {file.fidelity.agreement:.3f}")

    verified = onnxpress.verify(built.bundle, browser=True)
    for run in verified.browser:
        print(f"{run.device}: " + (f"{run.db:.1f} dB, {run.latency_ms:.0f} ms a text" if run.passed else run.note))
    for check in verified.checks:
        if check.passed is False:
            print(f"FAILED, {check.name}: {check.note}")
    print(*verified.notes, sep="\n")
    print(f"Try it: onnxpress serve {built.bundle}")
    return 0 if built.passed and verified.passed else 1


if __name__ == "__main__":
    sys.exit(main())
