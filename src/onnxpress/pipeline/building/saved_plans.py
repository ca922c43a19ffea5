"""`--plan`: save a build's tuning choices in its manifest, and read them back to replay the build."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from onnxpress.compression.tuner import SavedPlan
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.pipeline.building.options import BuildOptions
from onnxpress.pipeline.building.public import public_origin
from onnxpress.precisions import find_precision
from onnxpress.quantization.schemes import takes_block_size
from onnxpress.runtime.bundle import open_bundle
from onnxpress.runtime.manifest import MANIFEST
from onnxpress.version import __version__

SavedPlans = Mapping[str, SavedPlan]  # by precision


def read_plans(path: Path, model: str, options: BuildOptions) -> tuple[BuildOptions, SavedPlans]:
    """Return `options`, with the unset ones taken from an earlier bundle, and that bundle's plans."""
    manifest = open_bundle(path.parent if path.name == MANIFEST else path).manifest
    is_this_version = manifest.libraries.get("onnxpress") == __version__
    try:
        plans = {
            name: SavedPlan(dict(s["recipe"]), s["budget"], s["samples"], s["origin"], s["sha256"], is_this_version)
            for name, s in manifest.plans.items()
        }
        saved = {name: tuple(value) if isinstance(value, list) else value for name, value in manifest.options.items()}
        # A manifest is untrusted, so it cannot allow remote code or pickles.
        saved |= {"precision": tuple(plans), "trust_remote_code": False, "allow_pickle": False}
        saved |= {"no_verify": False, "max_memory": None}  # these describe the earlier build's machine
        if manifest.source == model:  # its main branch may have moved since
            saved["revision"] = manifest.revision
        if not any(takes_block_size(find_precision(name)) for name in options.precision or plans):
            saved.pop("block_size", None)
        options = dataclasses.replace(options, **{**saved, **options.given()})
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise OnnxpressError(f"The plan in {path} is damaged ({first_line(error)}). Build without --plan.") from error
    if missing := set(options.precision or ()) - set(plans):
        raise OnnxpressError(
            f"{path} has plans for {', '.join(plans)}, and none for {min(missing)}. Leave out --precision."
        )
    return options, plans


def as_saved(plan: SavedPlan) -> dict[str, object]:
    """Convert `plan` to its entry in the manifest, without the name of the user's data."""
    fields = vars(plan) | {"origin": public_origin(plan.origin)}
    return {name: value for name, value in fields.items() if name != "is_this_version"}


def refuse_other_samples(plan: SavedPlan, origin: str, fingerprint: str) -> None:
    """Raise if `plan` was calibrated on other samples. Another version may split differently, so only origins count."""
    is_alike = not plan.is_this_version and public_origin(plan.origin) == public_origin(origin)
    if plan.samples not in ("", fingerprint) and not is_alike:
        way_out = "Leave out --data" if plan.origin == "built-in" else "Give the same --data"
        raise OnnxpressError(
            f"The plan was calibrated on other samples ({plan.origin}). {way_out}, or build without --plan."
        )
