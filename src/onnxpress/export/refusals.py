"""Refuse folders that look like a checkpoint but cannot be built, before any weight is downloaded."""

from __future__ import annotations

from onnxpress.errors import OnnxpressError
from onnxpress.export.hub import ADAPTER_CONFIG, Checkpoint
from onnxpress.export.sentence_folder import read_sentence_folder

# Each of these libraries keeps a head, or its own inference code, outside the Transformers checkpoint.
_OTHER_LIBRARIES = {
    "config_setfit.json": "SetFit",
    "model_head.pkl": "SetFit",
    "gliner_config.json": "GLiNER",
    "artifact.metadata": "ColBERT",
    "model_index.json": "Diffusers",
}
_OTHER_TYPES = {"span-marker": "SpanMarker", "model2vec": "Model2Vec"}
_CHECKPOINTS_SHOWN = 5


def refuse_unsupported(checkpoint: Checkpoint) -> None:
    name, folder = checkpoint.options.model, checkpoint.folder
    config = checkpoint.config if checkpoint.has_file("config.json") else {}
    library = next((kind for file, kind in _OTHER_LIBRARIES.items() if checkpoint.has_file(file)), None)
    if library := library or _OTHER_TYPES.get(str(config.get("model_type"))):
        raise OnnxpressError(
            f"{name} is a {library} model, which onnxpress does not support: its network alone would give other "
            f"answers than {library} does. Export it with {library}, and give onnxpress the .onnx file."
        )
    if stored := config.get("quantization_config"):
        method = stored.get("quant_method", "another tool") if isinstance(stored, dict) else "another tool"
        raise OnnxpressError(f"{name} is quantized already, by {method}. Give the checkpoint that it was made from.")
    if checkpoint.options.task in (None, "feature-extraction", "text-ranking", "sparse-embedding"):
        read_sentence_folder(folder)
    if not checkpoint.has_file("config.json") and not checkpoint.has_file(ADAPTER_CONFIG):
        raise _no_config(checkpoint)
    has_weights = checkpoint.on_hub or any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))
    if not has_weights and (exported := sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])):
        raise OnnxpressError(f"{folder} holds ONNX files and no checkpoint. Name one of them, such as {exported[0]}.")


def _no_config(checkpoint: Checkpoint) -> OnnxpressError:
    name = checkpoint.options.model
    saved = sorted(checkpoint.folder.glob("checkpoint-*/"), key=lambda path: (len(path.name), path.name))
    if not saved:
        return OnnxpressError(f"{name} has no config.json. Give a model that `save_pretrained` wrote.")
    names = ", ".join(path.name for path in saved[-_CHECKPOINTS_SHOWN:])
    return OnnxpressError(
        f"{name} is a Trainer's output folder, whose latest checkpoints are {names}. Name one, such as {saved[-1]}. "
        "If it has no tokenizer, add --tokenizer with the base model's id."
    )
