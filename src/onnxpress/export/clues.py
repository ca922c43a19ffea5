"""Read the facts that show a checkpoint's task from its config files, before any weight is downloaded."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxpress.export.sentence_folder import CROSS_ENCODER, sentence_kind
from onnxpress.export.source import SourceOptions
from onnxpress.json_files import read_settings

LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel")  # suffixes of the architecture names of causal language models


class Clues:
    def __init__(self, options: SourceOptions, folder: Path, config: Mapping[str, Any], is_prompted: bool = False):
        """`is_prompted` says that a language model is to rank documents by a prompt."""
        self.options, self.config, self.is_prompted = options, config, is_prompted
        self.architecture = architecture = architecture_of(config)
        self.classes = list(map(str, (config.get("id2label") or {}).values()))
        self.is_timm = "pretrained_cfg" in config

        self.saved_as = sentence_kind(folder)  # the sentence-transformers class that saved the checkpoint
        self.has_modules, self.is_cross_encoder = self.saved_as is not None, self.saved_as == CROSS_ENCODER
        self.was_ranker = self.is_cross_encoder or any(key.startswith(("sbert_ce", "sentence_trans")) for key in config)

        self.takes_waveforms = "conv_stride" in config
        has_rate = "sampling_rate" in read_settings(folder / "preprocessor_config.json")
        self.takes_audio = self.takes_waveforms or "num_mel_bins" in config or has_rate
        self.takes_images = "vision_config" in config or "image_size" in config or "num_channels" in config

        # Audio classifiers are also called ForSequenceClassification.
        self.classifies_texts = architecture.endswith("ForSequenceClassification") and not self.takes_audio
        self.is_language_model = architecture.endswith(LANGUAGE_MODELS)
        generates = architecture.endswith(("ForConditionalGeneration", "MTModel", "HeadModel"))
        self.is_seq2seq = generates and bool(config.get("is_encoder_decoder"))
        has_head = self.is_seq2seq or architecture.endswith(("HeadModel", "VisionEncoderDecoderModel"))
        self.has_no_head = architecture.endswith(("Model", "WithProjection")) and not has_head


def architecture_of(config: Mapping[str, Any]) -> str:
    return str((config.get("architectures") or ["Model"])[0])
