"""`--plan`: what an earlier build decided, as its manifest keeps it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnxpress
from onnxpress.compression.tuner import SavedPlan
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.pipeline.building.options import BuildOptions
from onnxpress.runtime.bundle import open_bundle
from onnxpress.runtime.manifest import MANIFEST


@dataclass(frozen=True)
class SavedPlans:
    by_precision: Mapping[str, SavedPlan] = field(default_factory=dict)
    is_this_version: bool = False


def read_plans(path: Path, model: str, options: BuildOptions) -> tuple[BuildOptions, SavedPlans]:
    """An earlier bundle's plans, and `options` with that bundle's options wherever it has none of its own."""
    manifest = open_bundle(path.parent if path.name == MANIFEST else path).manifest
    try:
        plans = {
            name: SavedPlan(dict(saved["recipe"]), saved["budget"], saved["samples"], saved["origin"], saved["sha256"])
            for name, saved in manifest.plans.items()
        }
        saved = {name: tuple(value) if isinstance(value, list) else value for name, value in manifest.options.items()}
        # A file never grants itself the right to run code.
        saved |= {"precision": tuple(plans), "trust_remote_code": False, "allow_pickle": False}
        saved |= {"no_verify": False, "max_memory": None}  # those were for that machine
        if manifest.source == model:  # its main branch may have moved since
            saved["revision"] = manifest.revision
        if not any(name.startswith("int4") for name in options.precision or plans):
            saved.pop("block_size", None)
        options = dataclasses.replace(options, **{**saved, **options.given()})
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise OnnxpressError(f"The plan in {path} is damaged ({first_line(error)}). Build without --plan.") from error
    if missing := set(options.precision or ()) - set(plans):
        raise OnnxpressError(
            f"{path} has plans for {', '.join(plans)}, and none for {min(missing)}. Leave out --precision."
        )
    return options, SavedPlans(plans, manifest.libraries.get("onnxpress") == onnxpress.__version__)
