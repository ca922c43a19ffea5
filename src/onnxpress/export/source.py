"""What every kind of source provides."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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
LARGEST_TRIED = 4096  # the other side of a branch at a larger size may take too much memory to run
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


@dataclass(frozen=True)
class SourceOptions(ReadingOptions):
    model: str
    held_bytes: int | None = None  # a checkpoint that takes more than this in fp32 is read from its files as it runs
    module: ModuleOptions | None = None


@dataclass(frozen=True)
class Assumption:
    """Something about shapes that was true of the traced example."""

    description: str
    broken_at: Mapping[str, int]  # a size for each free axis, at which it does not hold
    limit: ShapeLimit | None = None  # the same as a condition that `load` can check, if it can be written as one


@dataclass(frozen=True)
class Export:
    graph: ir.Model
    assumptions: Callable[[], Sequence[Assumption]] = tuple  # worked out on demand, since that is symbolic algebra


@dataclass(frozen=True)
class Library:
    """Answers to raw inputs from the library that saved the model, through none of our processing."""

    name: str  # as the verdict says it: "sentence-transformers' encode"
    # The third argument is the original, opened. Only a library that cannot load the model itself runs that.
    answer: Callable[[Sequence[Sample], Call, Runner], list[Prediction]]
    least_db: float = 60.0
    reads_long: bool = True  # it treats an input that is too long as we mean to
    suited: Callable[[Sample], Sample] = lambda sample: sample  # as an input on which its answer is well defined
    comparable: Callable[[Sample, Prediction], Prediction] = lambda sample, prediction: prediction
    further_calls: Mapping[str, Call] = field(default_factory=dict)  # options that change answers, by the check's name
    takes_pairs: bool = True  # if the bundle does
    max_length: int | None = None  # the number of tokens at which it cuts a text, if it cuts any
    generated_length: int | None = None  # the model's own limit on what it generates, if it names one
    network: Runner | None = None  # its own copy of a model that generates, if that may differ from the original


@dataclass(frozen=True)
class Source:
    name: str  # a Hub id, or a file's or folder's name without the user's path
    revision: str | None
    processor: Processor  # opened from the files that the exporter wrote
    inputs: list[InputSpec]
    outputs: tuple[str, ...]
    size: int
    run: Runner | Path  # the original itself; an ONNX file is opened by whoever measures
    export: Callable[[], Export]
    notes: tuple[str, ...] = ()
    streamed: bool = False  # the weights were left in their files
    licence: Callable[[], dict[str, str]] = dict  # as its model card states it; this may download the card
    example: Tensors | None = None  # the user's own example inputs
    paddings: Paddings | None = None  # the inputs that mark padding, if their names do not tell
    library: Callable[[], Library | str] = lambda: "no library answers for a module or for plain arrays"  # or why none
    departures: tuple[str, ...] = ()  # the options by which the bundle answers otherwise than the checkpoint would
    is_merged: bool = False  # from an adapter, so the original is our own work, and only its library can vouch for it
    completed: Callable[[Runner], Runner] = lambda run: run  # adds what an ONNX file leaves to the files beside it
