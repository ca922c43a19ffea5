"""Validate the options of `build` before any work starts, and record them so that the build can be repeated."""

from __future__ import annotations

import dataclasses
import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnxpress.arguments import flag_of
from onnxpress.compression.rewriting import refuse_both_paddings
from onnxpress.errors import OnnxpressError, check_range, check_threads, unknown_choice
from onnxpress.evaluation.memory import held_bytes, total_memory
from onnxpress.export.modules.request import ModuleOptions
from onnxpress.export.source import ReadingOptions, Source, SourceOptions
from onnxpress.precisions import PRECISIONS, Precision, find_precision
from onnxpress.quantization.apply import check_settings, needed_opset
from onnxpress.quantization.schemes import takes_block_size
from onnxpress.quantization.settings import Filter, Settings
from onnxpress.targets import CPU, WEB, Target, find_target

AUTO = "auto"


@dataclass(frozen=True)
class BuildOptions(ReadingOptions):
    """The options of `build`, with a field for each command-line flag. None means that the option was not given."""

    precision: tuple[str, ...] | None
    target: str | None
    outputs: tuple[str, ...] | None
    keep_padding: bool
    exclude: tuple[str, ...] | None
    block_size: int | None
    column: Mapping[str, str] | None
    samples: int | None
    prune: bool
    no_calibration: bool
    min_agreement: float | None
    min_overlap: float | None
    trim_vocabulary: bool
    max_size: int | None
    no_verify: bool
    max_memory: int | None
    vendor_runtime: bool
    threads: int | None
    search_seconds: float = 180
    prune_seconds: float = 600

    def __post_init__(self) -> None:
        known = [*(precision.name for precision in PRECISIONS), AUTO]
        for name in self.precision or ([] if self.precision is None else [""]):
            if name not in known:
                raise unknown_choice("precision", name, known)
        if self.is_auto and len(self.precision or ()) > 1:
            raise OnnxpressError("--precision auto picks one precision, so it cannot be listed with others.")
        refuse_both_paddings(self.keep_padding, self.drop_padding)
        check_threads(self.threads)
        check_range(self.min_agreement, "--min-agreement", 0, 1)
        check_range(self.min_overlap, "--min-overlap", 0, 1)
        check_range(self.max_length, "--max-length", 4, 10**6)
        check_range(self.search_seconds, "--search-seconds", 0, 10**6)
        check_range(self.prune_seconds, "--prune-seconds", 0, 10**6)
        for settings in map(self.settings, self.precisions):
            check_settings(settings)
            if self.opset is not None and self.opset < needed_opset(settings):
                raise OnnxpressError(
                    f"{settings.precision.name} for {settings.target.name} needs opset {needed_opset(settings)}. "
                    "Raise --opset, or leave it out."
                )
        if self.block_size and not any(map(takes_block_size, self.precisions)):
            raise OnnxpressError("--block-size applies to int4 and int4-fp16. Leave it out, or add one of those.")

    @property
    def for_target(self) -> Target:
        return find_target(self.target or CPU.name)

    @property
    def is_for_web(self) -> bool:
        return self.target == WEB.name

    @property
    def is_auto(self) -> bool:
        return AUTO in (self.precision or ())

    @property
    def precisions(self) -> list[Precision]:
        """The precisions to build. For auto, the two that can be fastest come first, then the rest by accuracy."""
        usual = self.for_target.usual_precision
        names = ("fp32", usual, "fp16", "int8-weights", "int4") if self.is_auto else self.precision or (usual,)
        return [find_precision(name) for name in dict.fromkeys(names)]

    @property
    def memory(self) -> int:
        return total_memory() if self.max_memory is None else self.max_memory

    @property
    def held_bytes(self) -> int:
        """The size in bytes of the largest fp32 model to hold in memory. A larger one is streamed."""
        return 0 if self.no_verify else held_bytes(self.memory)

    def settings(self, precision: Precision) -> Settings:
        block_size = self.block_size if takes_block_size(precision) else None
        return Settings(
            precision,
            self.for_target.for_precision(precision),
            block_size=block_size,
            filter=Filter(exclude=self.exclude or ()),
        )

    def source(self, model: str, module: ModuleOptions | None) -> SourceOptions:
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(ReadingOptions)}
        return SourceOptions(model, held_bytes=self.held_bytes, module=module, **shared)

    def given(self) -> dict[str, Any]:
        idle = {field.name: field.default for field in dataclasses.fields(self)}
        values = [item for item in dataclasses.asdict(self).items() if item[0] != "threads"]  # it changes no file
        return {name: value for name, value in values if value not in (None, idle[name]) and value is not False}

    def command(self, source: Source, has_data: bool, module: ModuleOptions | None) -> str:
        """Return the command that repeats this build. It is published, so placeholders stand for the user's paths."""
        words = ["onnxpress", "build", "MODEL" if source.revision is None else source.name, "-o", "OUTPUT"]
        words += ["--data", "DATA"] if has_data else []
        words += [word for name, value in self.given().items() for word in _words(name, value)]
        return shlex.join([*words, *(module.words() if module else ())])


def _words(name: str, value: Any) -> list[str]:
    flag = flag_of(name)
    if value is True:
        return [flag]
    if name == "column":
        return [word for role, column in value.items() for word in (flag, f"{role}={column}")]
    if name == "prompts":
        return [flag, json.dumps(value)]
    if name == "exclude":
        return [word for pattern in value for word in (flag, pattern)]
    if name in ("max_size", "max_memory"):
        return [flag, f"{value}B"]
    return [flag, ",".join(value) if isinstance(value, tuple) else str(value)]
