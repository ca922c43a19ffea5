"""What `build` was asked for: checked before any work starts, and recorded so that it can be asked for again."""

from __future__ import annotations

import dataclasses
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxpress.bundle.manifest import MANIFEST
from onnxpress.bundle.reading import open_bundle
from onnxpress.errors import OnnxpressError, first_line, unknown_choice
from onnxpress.measure.memory import held_bytes, total_memory
from onnxpress.pipeline.arguments import check_range
from onnxpress.precisions import FOUR_BIT_LEEWAY, PRECISIONS, Precision, find_precision
from onnxpress.quantization.apply import check_settings, needed_opset
from onnxpress.quantization.settings import Filter, Settings
from onnxpress.sources.source import SourceRequest
from onnxpress.targets import WEB, find_target
from onnxpress.tasks.task import Task
from onnxpress.tuning.tuner import Recipe

AUTO = "auto"


@dataclass(frozen=True)
class BuildRequest:
    """Each field is the option of that name. None stands for an option that was not given."""

    task: str | None
    precision: tuple[str, ...] | None
    target: str | None
    revision: str | None
    pooling: str | None
    labels: tuple[str, ...] | None
    prompt: str | None
    score_tokens: tuple[str, ...] | None
    score_temperature: float | None
    opset: int | None
    outputs: tuple[str, ...] | None
    keep_padding: bool
    exclude: tuple[str, ...] | None
    block_size: int | None
    column: Mapping[str, str] | None
    samples: int | None
    no_calibration: bool
    min_agreement: float | None
    max_size: int | None
    no_verify: bool
    max_memory: int | None
    vendor_runtime: bool
    trust_remote_code: bool
    allow_pickle: bool

    def __post_init__(self) -> None:
        known = [*(precision.name for precision in PRECISIONS), AUTO]
        for name in self.precision or ([] if self.precision is None else [""]):
            if name not in known:
                raise unknown_choice("precision", name, known)
        if self.is_auto and len(self.precision or ()) > 1:
            raise OnnxpressError("--precision auto picks one precision, so it cannot be listed with others.")
        check_range(self.min_agreement, "--min-agreement", 0, 1)
        for settings in map(self.settings, self.precisions):
            check_settings(settings)
            if self.opset is not None and self.opset < needed_opset(settings):
                raise OnnxpressError(
                    f"{settings.precision.name} for {settings.target.name} needs opset {needed_opset(settings)}. "
                    "Raise --opset, or leave it out."
                )
        if self.block_size and not any(precision.scheme == "int4" for precision in self.precisions):
            raise OnnxpressError("--block-size applies to int4 and int4-fp16. Leave it out, or add one of those.")

    @property
    def is_for_web(self) -> bool:
        return self.target == WEB.name

    @property
    def is_auto(self) -> bool:
        return AUTO in (self.precision or ())

    @property
    def precisions(self) -> list[Precision]:
        """For auto, the candidates: the two that can be fastest, then the others from the most faithful down."""
        usual, others = ("fp16", ()) if find_target(self.target or "cpu").on_gpu else ("int8", ("fp16",))
        names = ("fp32", usual, *others, "int8-weights", "int4") if self.is_auto else self.precision or (usual,)
        return [find_precision(name) for name in dict.fromkeys(names)]

    @property
    def memory(self) -> int:
        return total_memory() if self.max_memory is None else self.max_memory

    @property
    def held_bytes(self) -> int:
        """The largest fp32 model to hold in memory."""
        return 0 if self.no_verify else held_bytes(self.memory)

    def settings(self, precision: Precision) -> Settings:
        block_size = self.block_size if precision.scheme == "int4" else None
        return Settings(
            precision,
            find_target(self.target or "cpu").for_precision(precision),
            block_size=block_size,
            filter=Filter(exclude=self.exclude or ()),
        )

    def budget(self, task: Task, precision: Precision, samples: int) -> float:
        if self.min_agreement is not None:
            return self.min_agreement
        return task.default_budget(samples, FOUR_BIT_LEEWAY if precision.scheme == "int4" and not self.is_auto else 1)

    def refuse_dropping_the_answer(self, task: Task) -> None:
        outputs = self.outputs
        if outputs is not None and task.generates:
            raise OnnxpressError(f"{task.name} needs all its outputs. Leave out --outputs.")
        if outputs is None or set(task.outputs) <= set(outputs):
            return
        # An embedder's answer can be read from its pooled output alone. No other task's can do without any.
        if "sentence_embedding" not in task.outputs or "sentence_embedding" not in outputs:
            raise OnnxpressError(f"The checks of {task.name} read {task.outputs[-1]}. Add it to --outputs.")

    def source(self, model: str) -> SourceRequest:
        return SourceRequest(
            model,
            self.task,
            self.revision,
            self.pooling,
            self.labels,
            self.opset,
            self.trust_remote_code,
            self.allow_pickle,
            prompt=self.prompt,
            score_tokens=self.score_tokens,
            score_temperature=self.score_temperature,
            held_bytes=self.held_bytes,
        )

    def given(self) -> dict[str, Any]:
        return {
            name: value for name, value in dataclasses.asdict(self).items() if value is not None and value is not False
        }

    def command(self, model: str, output: Path, data: object) -> str:
        words = ["onnxpress", "build", model, "-o", str(output)]
        words += ["--data", os.fspath(data)] if isinstance(data, str | os.PathLike) else []
        for name, value in self.given().items():
            flag = f"--{name.replace('_', '-')}"
            if name in ("exclude", "column"):
                items = value if name == "exclude" else [f"{role}={column}" for role, column in value.items()]
                words += [word for item in items for word in (flag, item)]
            else:
                text = (
                    ",".join(value)
                    if isinstance(value, tuple)
                    else f"{value}B"
                    if name.startswith("max_")
                    else str(value)
                )
                words += [flag] if value is True else [flag, text]
        return shlex.join(words)


@dataclass(frozen=True)
class SavedPlan:
    recipe: Recipe
    budget: float
    samples: str  # the fingerprint of what it was calibrated on
    origin: str
    sha256: str


def read_plans(path: Path, model: str, request: BuildRequest) -> tuple[BuildRequest, dict[str, SavedPlan]]:
    """An earlier bundle's plans, and `request` with that bundle's options wherever it has none of its own."""
    manifest = open_bundle(path.parent if path.name == MANIFEST else path).manifest
    try:
        plans = {
            name: SavedPlan(
                **{
                    **saved,
                    "recipe": Recipe(**{**saved["recipe"], "fixed_scales": tuple(saved["recipe"]["fixed_scales"])}),
                }
            )
            for name, saved in manifest.plans.items()
        }
        saved = {name: tuple(value) if isinstance(value, list) else value for name, value in manifest.options.items()}
        # A file never grants itself the right to run code.
        saved |= {"precision": tuple(plans), "trust_remote_code": False, "allow_pickle": False}
        saved |= {"no_verify": False, "max_memory": None}  # those were for that machine
        if manifest.source == model:  # its main branch may have moved since
            saved["revision"] = manifest.revision
        if not any(name.startswith("int4") for name in request.precision or plans):
            saved.pop("block_size", None)
        request = dataclasses.replace(request, **{**saved, **request.given()})
    except (KeyError, TypeError, AttributeError) as error:
        raise OnnxpressError(f"The plan in {path} is damaged ({first_line(error)}). Build without --plan.") from error
    if missing := set(request.precision or ()) - set(plans):
        raise OnnxpressError(
            f"{path} has plans for {', '.join(plans)}, and none for {min(missing)}. Leave out --precision."
        )
    return request, plans
