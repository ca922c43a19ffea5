"""Open a user's own PyTorch module as a `Source`."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from onnxpress.errors import OnnxpressError, quiet
from onnxpress.export.folder import class_names, write_folder
from onnxpress.export.modules.call import Bound, first_results
from onnxpress.export.modules.code_file import make_module
from onnxpress.export.modules.encoding import Encoding
from onnxpress.export.modules.free_axes import infer_axes
from onnxpress.export.modules.input_uses import watch_call
from onnxpress.export.modules.outputs import module_config, name_outputs, task_outputs
from onnxpress.export.modules.probing import Probe
from onnxpress.export.modules.request import ModuleOptions, split_code
from onnxpress.export.modules.state_dicts import load_weights, read_saved
from onnxpress.export.modules.stated_axes import stated_axes
from onnxpress.export.modules.valid_inputs import learn_inputs, same_values
from onnxpress.export.modules.working_copy import eager_attention, made_ready, working_copy
from onnxpress.export.source import DEFAULT_OPSET, Export, Source, SourceOptions
from onnxpress.export.tracing.runner import TorchRunner, check_opset, plain_layers
from onnxpress.graph.ports import InputSpec
from onnxpress.runtime.padding import PADDINGS_KEY, Paddings
from onnxpress.runtime.sample import Kind
from onnxpress.runtime.tasks import find_task
from onnxpress.runtime.tensors import Array

_UNDEFINED_AT_PADDING = (
    "PyTorch's fused and plain attention give this module different outputs at padded positions. The graph follows "
    "the plain one, and the checks compare real tokens only."
)


def open_module(request: SourceOptions, options: ModuleOptions, folder: Path) -> Source:
    check_opset(request.opset or DEFAULT_OPSET)
    # Standard output is for results, whatever the user's code prints.
    with torch.random.fork_rng(devices=[]), contextlib.redirect_stdout(sys.stderr), quiet():
        torch.default_generator.manual_seed(0)  # so that a constructor makes the same module each time
        return _open(request, options, folder)


def _open(request: SourceOptions, options: ModuleOptions, folder: Path) -> Source:
    task = find_task(request.task or "tensors")
    encoding = Encoding(task, options, request.trust_remote_code)
    name, module, notes = _module(request, options)
    call, example = encoding.example(module)
    results = first_results(module, call, example)
    outputs = name_outputs(results, options.output_names, example)
    ignored = set(outputs)
    outputs = outputs if task.kind is Kind.FEED else task_outputs(task, outputs, results)

    uses = watch_call(Bound(module, call, list(outputs.values())), example)
    unread = {key: array for key, array in example.items() if key not in uses.read}
    if len(unread) == len(example):
        raise OnnxpressError(f"The outputs of {name} depend on none of its inputs. Check what forward returns.")
    if unread:
        notes.append(f"The model never reads {', '.join(unread)}, so the graph has no such input; `run` ignores it.")
    call, example = call.without(unread), {key: array for key, array in example.items() if key not in unread}

    bound = Bound(module, call, list(outputs.values()))
    specs = [InputSpec(key, array.dtype, array.shape) for key, array in example.items()]
    probe = Probe(TorchRunner(bound, specs, tuple(outputs)), example)
    stated = options.dynamic_axes
    axes = infer_axes(probe) if stated is None else stated_axes(probe, stated, {*ignored, *unread})
    valid = learn_inputs(probe, axes, uses, encoding.longest)
    files = encoding.fitted(module, valid.specs, axes.notes)
    notes += [f"Inputs: {'; '.join(map(_describe, valid.specs))}.", *axes.notes]
    notes += files.notes

    config = module_config(module, results[outputs["logits"]].shape[-1] if task.has_labels else None)
    paddings = valid.paddings
    if task.kind is Kind.FEED and not request.drop_padding:
        if _padded_values_are_defined(module, probe, paddings):
            paddings = {}
        else:
            notes.append(_UNDEFINED_AT_PADDING)
    config |= {PADDINGS_KEY: paddings} if task.kind is Kind.FEED else {}
    labels = class_names(request, task, config)
    runner = TorchRunner(bound, valid.specs, tuple(outputs))

    def export() -> Export:
        with torch.random.fork_rng(devices=[]), contextlib.redirect_stdout(sys.stderr), eager_attention(module):
            return runner.export(valid.to_trace, request.opset or DEFAULT_OPSET)

    def run(feed: Mapping[str, Array]) -> dict[str, Array]:
        with torch.random.fork_rng(devices=[]), contextlib.redirect_stdout(sys.stderr):
            return runner(feed)

    return Source(
        name,
        None,
        write_folder(folder, request, task, config, labels, files, valid.specs),
        valid.specs,
        tuple(outputs),
        uses.weight_bytes,
        run,
        export,
        tuple(notes),
        example=None if options.example_inputs is None else example,
        paddings=paddings,
    )


def _padded_values_are_defined(module: torch.nn.Module, probe: Probe, paddings: Paddings) -> bool:
    """Whether fused and eager attention agree at padded positions, where PyTorch's fused kernels may differ."""
    for (name, padding), place in itertools.product(paddings.items(), (0, -1)):
        padded = probe.changed({name: probe.feed[name].copy()})
        padded.feed[name][0, place] = padding
        if padded.works():
            fused = padded.run(padded.feed)
            with eager_attention(module), plain_layers(module):
                plain = padded.run(padded.feed)
            if not all(same_values(np.nan_to_num(fused[key]), np.nan_to_num(plain[key])) for key in fused):
                return False
    return True


def _module(request: SourceOptions, options: ModuleOptions) -> tuple[str, torch.nn.Module, list[str]]:
    """Return the module's name without the user's path, an instance that may be changed, and notes for the user."""
    path, maker = split_code(request.model)
    if options.init is not None and (options.instance is not None or maker is None):
        raise OnnxpressError("--init holds the arguments for file.py:Class. This module is made already: leave it out.")
    notes = []
    if options.instance is not None:
        name, module = request.model, working_copy(_checked(options.instance), own_weights=options.weights is not None)
    elif maker is None:
        name, module = path.name, made_ready(_checked(read_saved(path, request.allow_pickle), path))
    else:
        name, module = f"{path.name}:{maker}", made_ready(_checked(make_module(path, maker, options.init or {})))
        notes += [f"There is no --weights, so the weights are those that {maker} starts with."] * (not options.weights)
    if options.weights is not None:
        notes += load_weights(module, Path(options.weights).expanduser(), request.allow_pickle)
    return name, module, notes


def _checked(module: object, path: Path | None = None) -> torch.nn.Module:
    way_out = f"Name its class, as in: onnxpress build model.py:MyModel --weights {path.name if path else 'FILE'}"
    if isinstance(module, torch.jit.ScriptModule):
        raise OnnxpressError(
            f"PyTorch's exporter does not read TorchScript, only its weights. {way_out} --allow-pickle"
        )
    if not isinstance(module, torch.nn.Module):
        what = f"{path.name} holds no module, at most its weights" if path else f"A {type(module).__name__} is no model"
        raise OnnxpressError(f"{what}. {way_out}")
    return module


def _describe(spec: InputSpec) -> str:
    return f"{spec.name} {np.dtype(spec.dtype).name} [{', '.join(map(str, spec.shape))}]"
