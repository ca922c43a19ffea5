"""Export an audio classifier or a CTC model, and check our feature extractor against Transformers'."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from onnxpress.errors import OnnxpressError, quiet
from onnxpress.export.checkpoints.assembly import Parts, trial_processor
from onnxpress.export.checkpoints.heads import Named
from onnxpress.export.checkpoints.loading import load_model
from onnxpress.export.folder import ProcessorFiles
from onnxpress.export.hub import Checkpoint
from onnxpress.export.preprocessors import load_processor
from onnxpress.graph.ports import BATCH, LENGTH, InputSpec
from onnxpress.runtime.processors.audio import FeatureExtractor, noise
from onnxpress.runtime.processors.processor import Processor, Task
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import Runner

_SAME_FEATURES = 1e-3  # a spectrogram in fp32 and one in fp64 differ by less
_TRACED_ROWS, _TRACED_SECONDS = 3, 0.53
_NO_MASK = "Padding changes this model's answers despite its mask, so the graph has none and takes recordings singly."
_SAME_ANSWER = 1e-3  # relative to the largest output value


def parts(checkpoint: Checkpoint, task: Task, save_more: Callable[[Path], object] = lambda folder: None) -> Parts:
    loaded = load_model(checkpoint, task)
    for allow_mask in (True, False):
        files = audio_preprocessor(checkpoint, allow_mask).and_then(save_more)
        processor = trial_processor(loaded, files, files.inputs)
        example = next(processor.batches([Sample(audio=noise(_TRACED_SECONDS, 16_000))])).feed
        example = {name: array.repeat(_TRACED_ROWS, 0) for name, array in example.items()}
        network = loaded.network(Named(loaded.model, task.outputs), files.inputs, example)
        if len(files.inputs) == 1 or _ignores_padding(processor, network.run):
            break
    return Parts(loaded, network, files if allow_mask else files.noting(_NO_MASK))


def _ignores_padding(processor: Processor, run: Runner) -> bool:
    """Whether a row of a batch, cut to its own frames, holds what the model gives for that recording alone."""
    samples = [Sample(audio=noise(seconds, 16_000)) for seconds in (0.413, 0.9)]
    cut = processor.answers(run, samples)[0].values
    alone = processor.task.read(
        {name: rows[0] for name, rows in run(next(processor.batches(samples[:1])).feed).items()}
    )
    return cut.shape == alone.shape and bool(np.abs(cut - alone).max() <= _SAME_ANSWER * np.abs(alone).max())


def audio_preprocessor(checkpoint: Checkpoint, allow_mask: bool = True) -> ProcessorFiles:
    extractor = load_processor(checkpoint, transformers.AutoFeatureExtractor, "feature extractor")
    if not allow_mask:
        extractor.return_attention_mask = False
    config = json.loads(extractor.to_json_string())
    if "sampling_rate" not in config or not _agree(extractor, encoder := FeatureExtractor(config)):
        raise OnnxpressError(
            f"{checkpoint.options.model} prepares sound with {type(extractor).__name__}, which gives neither a "
            "normalised waveform nor Whisper's log-mel spectrogram. Export it with another tool and give onnxpress "
            "the .onnx file."
        )
    shape = encoder.encode(noise(1, encoder.rate)).shape
    inputs = [InputSpec(encoder.input_name, np.dtype(np.float32), (BATCH, *(shape if len(shape) > 1 else [LENGTH])))]
    inputs += [InputSpec("attention_mask", np.dtype(np.int64), (BATCH, LENGTH))] * encoder.takes_mask
    return ProcessorFiles(extractor.save_pretrained, inputs=tuple(inputs))


def _agree(extractor: Any, encoder: FeatureExtractor) -> bool:
    for seconds in (0.37, 2.9):
        sound = noise(seconds, encoder.rate)
        with quiet():
            features = extractor(sound.waveform, sampling_rate=encoder.rate, return_tensors="np")
        if encoder.input_name not in features:
            return False
        theirs, ours = np.asarray(features[encoder.input_name][0]), encoder.encode(sound)
        if theirs.shape != ours.shape or np.abs(theirs - ours).max() > _SAME_FEATURES:
            return False
    return True
