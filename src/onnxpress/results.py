"""What the public functions return. `--json` prints these, field for field. Sizes are in bytes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

EXACT_DB = 200.0  # stands for zero error, since JSON has no infinity; its negative means no match at all


@dataclass(frozen=True)
class Check:
    """One comparison with the original model. `passed` is None if it could not be made, and `note` says why."""

    name: str
    passed: bool | None
    db: float | None = None  # signal to error ratio: each 6 dB more halves the error
    note: str = ""


@dataclass(frozen=True)
class Score:
    """How the original (`before`) and the new file (`after`) score on the data's labels, with 95% intervals."""

    measure: str
    before: float
    after: float
    before_interval: tuple[float, float]
    after_interval: tuple[float, float]
    change_interval: tuple[float, float]
    samples: int


@dataclass(frozen=True)
class Search:
    """How one way of searching with the new model compares with the original's search, over all the queries."""

    overlap: float  # the share of the original's top 10 that is in this top 10
    overlap_interval: tuple[float, float]  # at 95%
    scores: tuple[Score, ...]  # nDCG@10 and recall@10, if the data has labels


@dataclass(frozen=True)
class Retrieval:
    """Whether search results hold, for an embedder that was given queries and documents."""

    queries: int
    documents: int
    budget: float  # the least overlap that passes
    own: Search  # new vectors for the queries and for the documents
    mixed: Search | None  # new queries among the old document vectors; None if they differ in size, or if `departs`
    has_stored_vectors: bool = False  # the old vectors are the user's own, and not made by the original here
    departs: bool = False  # the original searched with build options, such as --max-length, that change its vectors

    @property
    def met(self) -> bool:
        return self.own.overlap >= self.budget - 1e-9

    @property
    def can_mix(self) -> bool:
        return self.mixed is not None and self.mixed.overlap >= self.budget - 1e-9


@dataclass(frozen=True)
class Fidelity:
    db: float
    measure: str  # the task's metric, such as label agreement, cosine or rank correlation
    agreement: float
    budget: float  # the least agreement that passes
    samples: int
    score: Score | None = None
    divergence: float | None = None  # for generation: KL from the original's next tokens, in nats
    in_words: str = ""  # as in "the same label on 63 of 64"
    retrieval: Retrieval | None = None

    @property
    def met(self) -> bool:
        return self.agreement >= self.budget - 1e-6  # a cosine of fp32 vectors is not exactly 1


@dataclass(frozen=True)
class SampleReport:
    origin: str
    tuned_on: int
    judged_on: int
    truncated: int


@dataclass(frozen=True)
class RewriteReport:
    name: str
    count: int
    candidates: int | None = None
    reason: str = ""  # why some candidates were skipped, or why the rewrite was undone
    backed_off: bool = False
    id: str = ""  # stable, whereas `name` is display text


@dataclass(frozen=True)
class WeightReport:
    name: str
    shape: tuple[int, ...]
    stored_as: str  # a scheme, or a float type
    reason: str = ""  # why that is not the precision asked for
    db: float | None = None  # the signal-to-error ratio of this layer's output, if calibration measured it


@dataclass(frozen=True)
class Speed:
    """The median latency per sample, on the machine that built the bundle."""

    workload: str
    milliseconds: float
    original_milliseconds: float
    speedup: float


@dataclass(frozen=True)
class KeptBlock:
    name: str  # the name of the block's last weight
    unit: str  # heads or neurons; key/value heads under grouped-query attention
    kept: int
    whole: int
    value_size: int  # of each head; this and the next field are 0 for neurons
    whole_value_size: int


@dataclass(frozen=True)
class PrunedSize:
    """One model size that pruning tried. Agreement is measured before quantizing, on held-out rows."""

    work: float
    speedup: float  # over the unpruned model in the same precision
    agreement: float
    out_of_domain: float | None  # the agreement on built-in samples
    meets_budget: bool  # with a margin for chance


@dataclass(frozen=True)
class Pruning:
    work: float  # the share of the blocks' multiply-adds that is left
    fitted_on: int
    blocks: tuple[KeptBlock, ...]  # empty if the model was left unpruned
    sizes: tuple[PrunedSize, ...]  # empty if a plan was replayed


@dataclass(frozen=True)
class FileReport:
    precision: str
    path: str  # relative to the bundle; for an encoder-decoder model, the decoder's file
    size: int
    passed: bool | None  # None, as `fidelity` is, if the file was not compared with the original
    fidelity: Fidelity | None
    checks: tuple[Check, ...]
    speeds: tuple[Speed, ...]
    weights: tuple[WeightReport, ...]
    notes: tuple[str, ...] = ()  # what tuning did
    to_blame: tuple[str, ...] = ()  # the most sensitive layers, if the budget was missed
    pruning: Pruning | None = None  # with --prune
    fused: FileReport | None = None  # the same file in the fused engine, which is kept only if it passed
    fused_layers: tuple[int, int] = (0, 0)  # the attention layers that the fused engine runs, and their total
    why_not_fused: str = ""

    @property
    def in_each_engine(self) -> tuple[FileReport, ...]:
        """This report, then the fused engine's if there is one. `load` runs the last of them."""
        return (self, self.fused) if self.fused else (self,)

    @property
    def is_pruned(self) -> bool:
        return bool(self.pruning and self.pruning.blocks)


@dataclass(frozen=True)
class BuildResult:
    bundle: Path
    source: str
    task: str
    target: str
    passed: bool | None  # None if nothing fell short, but a file was not compared with the original
    original_size: int
    files: tuple[FileReport, ...]
    rewrites: tuple[RewriteReport, ...]
    checks: tuple[Check, ...]  # of the rewritten fp32 graph that every file is made from
    samples: SampleReport
    notes: tuple[str, ...]
    original_engine: str = "PyTorch"  # what the speeds are compared with
    library: str = ""  # the library whose answers on raw inputs the bundle was checked against, or why there was none
    library_checks: tuple[Check, ...] = ()
    departures: tuple[str, ...] = ()  # the build options that make its answers differ from the checkpoint's
    input_limits: tuple[str, ...] = ()  # conditions on the inputs' shapes; `load` refuses inputs that break one


@dataclass(frozen=True)
class QuantizeResult:
    files: tuple[Path, ...]
    precision: str
    original_size: int
    size: int
    written: bool  # False for a dry run
    weights: tuple[WeightReport, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class OptimizeResult:
    files: tuple[Path, ...]
    passed: bool
    original_size: int
    size: int
    rewrites: tuple[RewriteReport, ...]
    checks: tuple[Check, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Difference:
    """A setting in which two compared models differ, with each one's value as text."""

    setting: str
    reference: str
    candidate: str


@dataclass(frozen=True)
class Comparison:
    reference: str
    candidate: str
    passed: bool | None  # None if the candidate is lossy and met its budget only on random inputs
    fidelity: Fidelity
    differences: tuple[Difference, ...] = ()
    inputs: str = ""  # how the samples were changed to bring out a difference, if they were


@dataclass(frozen=True)
class BrowserRun:
    """One file on one of the browser's engines. `loads` and `passed` are None if it was not run; `note` says why."""

    precision: str
    device: str  # wasm or webgpu
    loads: bool | None
    passed: bool | None
    db: float | None = None  # against the bundle's stored answers
    load_ms: float | None = None
    latency_ms: float | None = None  # the median for one sample
    note: str = ""


@dataclass(frozen=True)
class VerifyResult:
    passed: bool | None  # None if nothing fell short, but a file or a comparison is not checked
    checks: tuple[Check, ...]
    comparisons: tuple[Comparison, ...]
    notes: tuple[str, ...]
    browser: tuple[BrowserRun, ...] = ()


@dataclass(frozen=True)
class Timing:
    model: str
    threads: int
    batch_size: int
    length: int | None
    median_ms: float
    p95_ms: float
    spread: float  # the interquartile range as a share of the median
    samples_per_second: float
    speedup: float  # over the first model named
    peak_memory: int  # the peak so far of the process that runs this model
    size: int
    # For generation, where the times above are for the prompt and all its new tokens:
    first_token_ms: float | None = None
    tokens_per_second: float | None = None  # after the first token, summed over the batch


@dataclass(frozen=True)
class BenchResult:
    timings: tuple[Timing, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    shape: tuple[int | str, ...] | None


@dataclass(frozen=True)
class TensorReport:
    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int


@dataclass(frozen=True)
class RuntimeNeed:
    """A lower bound on the ONNX Runtime version that can run a file on the CPU."""

    version: str
    reasons: tuple[str, ...]  # what an older one lacks; empty if the file needs nothing that is known to be new
    unknown: tuple[str, ...]  # features that no release known to onnxpress supports


@dataclass(frozen=True)
class InspectResult:
    files: tuple[Path, ...]
    size: int
    ir_version: int
    opsets: dict[str, int]
    producer: str
    metadata: dict[str, str]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    operators: dict[str, int]
    bytes_by_type: dict[str, int]
    largest: tuple[TensorReport, ...]
    oldest_runtime: RuntimeNeed


@dataclass(frozen=True)
class PushResult:
    repo: str
    url: str
    commit: str | None  # None for a dry run
    private: bool
    files: dict[str, int]  # with their sizes
    removed: tuple[str, ...]  # files of an earlier push that the bundle no longer has
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Label:
    label: str
    score: float


@dataclass(frozen=True)
class Span:
    """A named entity or an extracted answer. `start` and `end` are character offsets."""

    text: str
    start: int
    end: int
    score: float
    label: str | None = None


@dataclass(frozen=True)
class Segment:
    """A part of a transcript. `start` and `end` are in seconds."""

    text: str
    start: float
    end: float


@dataclass(frozen=True)
class Box:
    """One object in an image, with its corners in the pixels of the image as it was given."""

    label: str
    score: float
    xmin: float
    ymin: float
    xmax: float
    ymax: float


@dataclass(frozen=True)
class Prediction:
    """A model's result for one input. Each task fills only the fields that apply to it."""

    labels: tuple[Label, ...] | None = None  # the likeliest first; for fill-mask, words
    spans: tuple[Span, ...] | None = None
    score: float | None = None
    vector: tuple[float, ...] | None = None
    outputs: dict[str, list[object]] | None = None  # for a model without a task
    truncated: bool = False  # a part of the text was not read, or a part of the recording not transcribed
    text: str | None = None  # a transcript, or generated text
    segments: tuple[Segment, ...] | None = None  # a transcript, chunk by chunk
    boxes: tuple[Box, ...] | None = None  # the likeliest first
    sparse: dict[int, float] | None = None  # a weight by token id, for those that are not zero
    vectors: tuple[tuple[float, ...], ...] | None = None  # one for each token, for late interaction
    finish_reason: str | None = None  # why generated text ends: "stop", or "length" if it ran out of room
    new_tokens: int | None = None  # in generated text
    # Only with a trimmed vocabulary: whether the input has a letter outside it, so that its tokens may have changed.
    other_alphabet: bool | None = None


@dataclass(frozen=True)
class RunResult:
    output: Path
    rows: int  # the output has one row for each input row, in the same order
    failed: int  # rows with an error in place of a prediction
    truncated: int
    failures: tuple[str, ...]  # the first few errors, each with the number of its row
    notes: tuple[str, ...]
    unfinished: int = 0  # rows whose generated text stopped at a length limit
    other_alphabet: int = 0  # rows with a letter outside the bundle's trimmed vocabulary
