"""A checkpoint's feature extractor, in the form that runs without Transformers."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from onnxpress.errors import OnnxpressError
from onnxpress.graph.ports import BATCH, LENGTH, InputSpec
from onnxpress.sources.hub import Checkpoint
from onnxpress.sources.preprocessors import load_processor
from onnxpress.sources.tracing.runner import quiet
from onnxpress.tasks.encoding.audio import AudioEncoder
from onnxpress.tasks.feeding.recordings import noise

_SAME_FEATURES = 1e-3  # a spectrogram in fp32 and one in fp64 differ by less


@dataclass(frozen=True)
class AudioPreprocessor:
    encoder: AudioEncoder
    save: Callable[[Path], object]
    inputs: list[InputSpec]


def audio_preprocessor(checkpoint: Checkpoint, allow_mask: bool = True) -> AudioPreprocessor:
    extractor = load_processor(checkpoint, transformers.AutoFeatureExtractor, "feature extractor")
    if not allow_mask:
        extractor.return_attention_mask = False
    config = json.loads(extractor.to_json_string())
    if "sampling_rate" not in config or not _agree(extractor, encoder := AudioEncoder(config)):
        raise OnnxpressError(
            f"{checkpoint.request.model} prepares sound with {type(extractor).__name__}, which gives neither a "
            "normalised waveform nor Whisper's log-mel spectrogram. Export it with another tool and give onnxpress "
            "the .onnx file."
        )
    shape = encoder.encode(noise(1, encoder.rate)).shape
    inputs = [InputSpec(encoder.input_name, np.dtype(np.float32), (BATCH, *(shape if len(shape) > 1 else [LENGTH])))]
    inputs += [InputSpec("attention_mask", np.dtype(np.int64), (BATCH, LENGTH))] * encoder.takes_mask
    return AudioPreprocessor(encoder, extractor.save_pretrained, inputs)


def _agree(extractor: Any, encoder: AudioEncoder) -> bool:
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
