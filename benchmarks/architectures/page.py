"""docs/models.md, from the outcomes."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from importlib.metadata import version

from benchmarks.architectures.outcome import Outcome, Share, Status

_OPENING = """\
# Models

Use this page to see whether an architecture builds. Rewrites and quantization go by a graph's structure, so most
architectures need no code of their own. The tables give the result for a tiny random model of each encoder and
vision architecture in Transformers {transformers}, with PyTorch {torch} and ONNX Runtime {onnxruntime}:
**{built} of {tried} build and verify ({share:.1%}).** `python -m benchmarks.architectures` writes this page.
Give that command names, such as `bert swin`, to try only those.

## What is swept

- **Text:** every `model_type` in Transformers' auto mapping for masked language modelling, and every one in those for
  sequence classification, token classification or question answering that is in no mapping for generation.
- **Vision:** every one in the mappings for image classification and for image models.
- Of these, an architecture is [left out](#left-out) only if it is an encoder-decoder or a decoder, takes video, needs
  more than a text or one image, or cannot be loaded without another package. Nothing is left out for failing.

Each gets its default config with two layers, or one block a stage, and with windows shorter than the longest input. Its
gates and layer scales are far from zero. It is built in `fp32` and `int8`, for classification where it has such a head
and for embeddings otherwise, with no budget and no search. It counts as built if all of these hold:

- The bundle passes its own checks, at shapes and paddings that tracing never saw.
- `fp32` reaches an SQNR of 70 dB against a freshly loaded PyTorch model at yet another shape, and different inputs get
  different answers.
- `int8` holds int8 weights, and reaches 15 dB against PyTorch.

Random weights show that a graph is right. How much accuracy a trained model keeps is measured by its own build. Text
models share one small tokenizer here; a real one must be a tokenizer that can be saved as `tokenizer.json`.

## Reading the tables

**Attention** counts the attention blocks that were matched, of those found. **Padding removed** counts the matmuls that
run on real tokens only, of those that would run on every token. A dash means that there are none. A model without
either is still right, only slower; see [Rewrites](performance.md#rewrites). **Fused engine** counts the attention
layers of the `int8` file that [our kernels](performance.md#the-fused-engine) run. They run none unless they agree with
ONNX Runtime.
"""
_ANSWERS = {Status.BUILDS: "yes", Status.REFUSED: "no, refused", Status.FALLS_SHORT: "no, falls short"}
# What agreeing with PyTorch on a CPU cannot show.
_CAVEATS = {"mra": "Without its CUDA kernel, Transformers gives zeros for its attention, and so does the graph."}


def page(outcomes: Sequence[Outcome]) -> str:
    tried = [outcome for outcome in outcomes if outcome.status is not Status.LEFT_OUT]
    built = sum(outcome.status is Status.BUILDS for outcome in tried)
    versions = {name: version(name).partition("+")[0] for name in ("transformers", "torch", "onnxruntime")}
    text = [_row(outcome, padded=True) for outcome in tried if not outcome.task.startswith("image")]
    vision = [_row(outcome, padded=False) for outcome in tried if outcome.task.startswith("image")]
    left_out: dict[str, list[str]] = {}
    for outcome in outcomes:
        if outcome.status is Status.LEFT_OUT:
            left_out.setdefault(outcome.reason, []).append(f"`{outcome.name}`")
    return "\n".join(
        [
            _OPENING.format(built=built, tried=len(tried), share=built / max(len(tried), 1), **versions),
            _table("Text", ["Architecture", "Builds", "Attention", "Padding removed", "Fused engine", "Notes"], text),
            _table("Vision", ["Architecture", "Builds", "Attention", "Fused engine", "Notes"], vision),
            _table("Left out", ["Why", "Architectures"], [[why, ", ".join(names)] for why, names in left_out.items()]),
        ]
    )


def _row(outcome: Outcome, padded: bool) -> list[str]:
    shares = {"Attention": outcome.attention} | ({"Padding": outcome.padding} if padded else {})
    shares["Fused engine"] = outcome.fused
    notes = [*outcome.backed_off, *outcome.notes, _CAVEATS.get(outcome.name)]
    if outcome.status is not Status.BUILDS:
        answer = _ANSWERS.get(outcome.status, f"**{outcome.status}**")
        return [f"`{outcome.name}`", answer, *[""] * len(shares), textwrap.shorten(outcome.reason, 400)]
    notes += [f"{name}: {share.reason}." for name, share in shares.items() if share.reason]
    return [f"`{outcome.name}`", "yes", *map(_counted, shares.values()), " ".join(filter(None, notes))]


def _counted(share: Share) -> str:
    return f"{share.count} of {share.candidates}" if share.candidates else "no" if share.reason else "-"


def _table(title: str, heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cell.replace('|', '/') for cell in row)} |" for row in (heads, *rows)]
    return "\n".join([f"## {title}", "", lines[0], "|" + "---|" * len(heads), *lines[1:], ""])
