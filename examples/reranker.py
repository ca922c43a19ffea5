"""Make int8 and int4 rankers of a language model of any size, and try them on two documents.

    python examples/reranker.py HuggingFaceTB/SmolLM2-135M-Instruct out --score-tokens Yes,No
    python examples/reranker.py zeroentropy/zerank-1-small out

The prompts and score tokens of zerank and Qwen3-Reranker are known. A model too large to hold is streamed from its
files. Afterwards, `onnxpress push out you/name` uploads the bundle.
"""

import argparse

import onnxpress

QUERY = "What is the capital of Norway?"
DOCUMENTS = ["Oslo is the capital of Norway.", "Cats sleep for most of the day."]


def main(model, output, score_tokens=None, samples=None):
    result = onnxpress.build(
        model, output, task="text-ranking", score_tokens=score_tokens, precision=["int8", "int4"], samples=samples
    )
    for file in result.files:
        print(f"{file.path}: {file.size / 1e6:.1f} MB, {'passed' if file.passed else 'not shown to be right'}")
        predictions = onnxpress.run(output, DOCUMENTS, query=QUERY, precision=file.precision)
        for document, prediction in zip(DOCUMENTS, predictions, strict=True):
            print(f"  {prediction.score:.3f} {document}")
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("output")
    parser.add_argument("--score-tokens")
    parser.add_argument("--samples", type=int)
    raise SystemExit(0 if main(**vars(parser.parse_args())).passed else 1)
