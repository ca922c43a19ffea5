"""Run a bundle's files in Chromium, on wasm and on WebGPU, and compare with the answers stored at build time."""

from __future__ import annotations

import contextlib
import statistics
from pathlib import Path

from onnxpress.errors import OnnxpressError
from onnxpress.precisions import find_precision
from onnxpress.progress import Progress
from onnxpress.results import BrowserRun, Check, VerifyResult
from onnxpress.runtime.bundle import Bundle
from onnxpress.runtime.processors.tokenization import POOLING_MASK
from onnxpress.runtime.verification import StoredAnswers, none_failed
from onnxpress.targets import WEB
from onnxpress.web.engines import WASM, WEBGPU, default_precision, is_for_webgpu
from onnxpress.web.harness import Adapter, Harness, open_harness
from onnxpress.web.memory import wasm_objection
from onnxpress.web.page_tokens import check_page_tokens
from onnxpress.web.session import BrowserLoadError, BrowserSession
from onnxpress.web.transformers_js import PIPELINE_CHECK, check_pipeline

_TIMED_CALLS, _TIMED_MS = 9, 2000  # whichever comes first


def check_in_browser(bundle: Bundle, threads: int | None, progress: Progress) -> VerifyResult:
    stored, runs = StoredAnswers(bundle), []
    with open_harness(progress) as harness:
        adapter = harness.adapter()
        for precision in bundle.manifest.models:
            for device in (WASM, WEBGPU):
                if reason := _why_not(bundle, precision, device, adapter):
                    runs.append(BrowserRun(precision, device, None, None, note=reason))
                else:
                    progress(f"Running {precision} on {device}", None)
                    runs.append(_run(harness, stored, precision, device, threads))
        progress("Loading it with Transformers.js", None)
        checks = _check_transformers_js(harness, bundle, stored)
        if bundle.manifest.target == WEB.name:
            checks += check_page_tokens(harness, _files(bundle), stored.processor, stored.samples)
        note = f"Chromium {harness.version}."
    if adapter is not None:
        software = ", which is software: its answers count, its times do not" if adapter.software else ""
        note += f" WebGPU is on {adapter.name}{software}."
        if adapter.narrow_subgroups:
            note += " Its subgroups were turned off, as on the demo page: with them the runtime gets attention wrong."
    if all(run.loads is None for run in runs):
        checks.append(Check("in the browser", False, note="no file could be run here"))
    passed = none_failed(checks) and all(run.passed is not False for run in runs)
    return VerifyResult(passed, tuple(checks), (), (note,), tuple(runs))


def _why_not(bundle: Bundle, precision: str, device: str, adapter: Adapter | None) -> str | None:
    if device == WASM:
        return _why_not_on_wasm(bundle, precision)
    if adapter is None:
        return "Chromium found no WebGPU adapter"
    return "the adapter lacks shader-f16" if find_precision(precision).half and not adapter.has_fp16 else None


def _why_not_on_wasm(bundle: Bundle, precision: str) -> str | None:
    if not is_for_webgpu(precision):  # a file that is written for wasm and does not fit is tried anyway, and fails
        return None
    size = next(file["size"] for file in bundle.manifest.result["files"] if file["precision"] == precision)
    return wasm_objection(find_precision(precision), size)


def _run(harness: Harness, stored: StoredAnswers, precision: str, device: str, threads: int | None) -> BrowserRun:
    sessions: list[BrowserSession] = []

    def open_file(path: Path) -> BrowserSession:
        sessions.append(stack.enter_context(contextlib.closing(BrowserSession(harness, path, device, threads))))
        return sessions[-1]

    def spent() -> float:
        return sum(sum(session.run_ms) for session in sessions)

    with contextlib.ExitStack() as stack:
        try:
            run = stored.runner(precision, open_file)
            check, times = stored.check(precision, run), list[float]()
            while stored.samples and len(times) < _TIMED_CALLS and sum(times) < _TIMED_MS:
                before = spent()
                stored.processor.answers(run, stored.samples[:1])
                times.append(spent() - before)
        except OnnxpressError as error:
            return BrowserRun(precision, device, not isinstance(error, BrowserLoadError), False, note=str(error))
    load_ms, latency_ms = sum(session.load_ms for session in sessions), statistics.median(times) if times else None
    return BrowserRun(precision, device, True, check.passed, check.db, load_ms, latency_ms, check.note)


def _check_transformers_js(harness: Harness, bundle: Bundle, stored: StoredAnswers) -> list[Check]:
    manifest = bundle.manifest
    precision = default_precision({name: model.passed for name, model in manifest.models.items()}, WASM)
    if manifest.target != WEB.name:
        reason = f"the bundle is for {manifest.target}; --target web adds the settings that it needs"
    elif manifest.text is not None and manifest.text.prompt is not None:
        reason = "it has none for ranking by a language model"
    elif manifest.text is not None and manifest.text.message_format is not None:
        reason = "it has none that puts each text through the model's chat template"
    elif manifest.text is not None and not manifest.text.pools_prompt:
        reason = f"it has none that makes the input {POOLING_MASK}"
    elif stored.processor.config.get("model_type") == "timm_wrapper":
        reason = "its pipelines know none of timm's models; load it with PreTrainedModel, as the demo page does"
    elif precision is None:
        reason = f"it has no dtype for {', '.join(manifest.models)}"
    elif _why_not_on_wasm(bundle, precision):
        reason = f"with no options it uses wasm, where {precision} does not fit"
    else:
        return check_pipeline(harness, _files(bundle), stored.processor, stored.samples)
    return [Check(PIPELINE_CHECK, None, note=reason)]


def _files(bundle: Bundle) -> dict[str, Path]:
    return {name: bundle.folder / name for name in bundle.manifest.hashes}
