"""`--plan`: what an earlier build decided, as its manifest keeps it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from onnxpress.bundle.manifest import MANIFEST
from onnxpress.bundle.reading import open_bundle
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.pipeline.building.request import BuildRequest
from onnxpress.tuning.tuner import Recipe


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
