"""`Source`, the interface that checkpoints, PyTorch modules and ONNX files share, and the options for opening one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from onnxpress.call import Call
from onnxpress.export.modules.request import ModuleOptions
from onnxpress.graph.ports import InputSpec
from onnxpress.results import Prediction
from onnxpress.runtime.padding import Paddings
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.shape_limits import ShapeLimit
from onnxpress.runtime.tensors import Runner, Tensors

DEFAULT_OPSET = 21  # the newest that ONNX Runtime 1.22 and the browser both load with IR version 10
LARGEST_TRIED = 4096  # the largest axis size at which a branch is tested; more may not fit in memory
POOLINGS = ("cls", "mean", "last", "pooler")


@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    """The options that say how a model is to be read. Each field is the option of that name."""

    task: str | None = None
    revision: str | None = None
    pooling: str | None = None
    labels: tuple[str, ...] | None = None
    opset: int | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False
    prompt: str | None = None
    score_tokens: tuple[str, ...] | None = None
    score_temperature: float | None = None
    drop_padding: bool = False  # for a model without a task: outputs at padded positions are not compared
    prompts: Mapping[str, str] | None = None
    prompt_name: str | None = None
    language: str | None = None
    max_length: int | None = None


@dataclass(frozen=True)
class SourceOptions(ReadingOptions):
    model: str
    held_bytes: int | None = None  # a checkpoint larger than this in fp32 is streamed from its files
    module: ModuleOptions | None = None


@dataclass(frozen=True)
class Assumption:
    """A condition on input shapes that held for the traced example, and that the graph may depend on."""

    description: str
    broken_at: Mapping[str, int]  # a size for each free axis, at which the condition is false
    limit: ShapeLimit | None = None  # the condition in a form that `load` can check, if there is one


@dataclass(frozen=True)
class Export:
    graph: ir.Model
    assumptions: Callable[[], Sequence[Assumption]] = tuple  # worked out on demand, since that is symbolic algebra


@dataclass(frozen=True)
class Library:
    """A reference for the bundle: the model's own library, run on raw inputs with none of our processing."""

    name: str  # as the report shows it: "sentence-transformers' encode"
    # The `Runner` is the original model. It is used only if the library cannot load the model itself.
    answer: Callable[[Sequence[Sample], Call, Runner], list[Prediction]]
    least_db: float = 60.0
    reads_long: bool = True  # whether it handles an input that is too long as the bundle does
    suited: Callable[[Sample], Sample] = lambda sample: sample  # adapts a sample so that its answer is well defined
    comparable: Callable[[Sample, Prediction], Prediction] = lambda sample, prediction: prediction
    further_calls: Mapping[str, Call] = field(default_factory=dict)  # more call options to compare, by check name
    takes_pairs: bool = True  # whether to compare text pairs too, if the bundle takes them
    max_length: int | None = None  # the number of tokens at which it truncates a text, if it does
    generated_length: int | None = None  # the model's own limit on generation, in tokens
    network: Runner | None = None  # the library's own copy of a generative model, if that may differ from the original


@dataclass(frozen=True)
class Source:
    name: str  # a Hub id, or a file's or folder's name without the user's path
    revision: str | None
    processor: Processor  # opened from the files that the exporter wrote
    inputs: list[InputSpec]
    outputs: tuple[str, ...]
    size: int
    run: Runner | Path  # runs the original model; an ONNX file is a path, which the caller opens
    export: Callable[[], Export]
    notes: tuple[str, ...] = ()
    streamed: bool = False  # the weights were left in their files
    licence: Callable[[], dict[str, str]] = dict  # as its model card states it; this may download the card
    example: Tensors | None = None  # the user's own example inputs
    paddings: Paddings | None = None  # the inputs that mark padding, if their names do not show it
    library: Callable[[], Library | str] = lambda: "no library answers for a module or for plain arrays"  # or why not
    departures: tuple[str, ...] = ()  # the options that make the bundle's answers differ from the checkpoint's
    is_merged: bool = False  # we merged it from an adapter, so only its library can confirm that the original is right
    completed: Callable[[Runner], Runner] = lambda run: run  # wraps a runner with the pooling that an ONNX file lacks
    untrimmed: Source | None = None  # the same model before --trim-vocabulary

    def with_processor(self, change: Callable[[Processor], Processor]) -> Source:
        """Apply `change` to the processor, and to the untrimmed model's, so that both are asked the same questions."""
        untrimmed = self.untrimmed and self.untrimmed.with_processor(change)
        return replace(self, processor=change(self.processor), untrimmed=untrimmed)
