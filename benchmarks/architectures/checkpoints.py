"""A tiny checkpoint of an architecture, with random weights through which any mistake shows."""

from __future__ import annotations

import ast
import json
import math
import operator
import string
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from benchmarks.architectures.catalogue import Architecture
from benchmarks.architectures.shrinking import IMAGE_SIDE, POSITIONS, small_config
from onnxpress.data.built_in import built_in_samples
from onnxpress.export.image_settings import needs_torchvision
from onnxpress.runtime.media.images import open_image
from onnxpress.runtime.sample import Kind

_PIECES = string.ascii_lowercase + string.digits
_WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *_PIECES, *(f"##{piece}" for piece in _PIECES), ".", ","]
_VOCABULARY = {
    "vocab_size": len(_WORDS),
    **dict.fromkeys(("bos_token_id", "cls_token_id"), 0),
    **dict.fromkeys(("pad_token_id", "pad_index"), 1),
    **dict.fromkeys(("eos_token_id", "sep_token_id"), 2),
    "mask_token_id": 4,
}


def save_checkpoint(architecture: Architecture, folder: Path) -> None:
    torch.manual_seed(0)
    config = small_config(architecture.name, _VOCABULARY)
    model = getattr(transformers, architecture.class_name)(config).eval()
    _randomise(model)
    model.config.save_pretrained(folder)
    if architecture.sees:
        _save_image_processor(architecture.name, folder)
        _settle_batch_norms(model, folder)
    else:
        vocabulary = {word: index for index, word in enumerate(_WORDS)}
        words = transformers.BertTokenizer(vocab=vocabulary).backend_tokenizer
        special = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk", "mask")}
        types = ["token_type_ids"] if getattr(model.config, "type_vocab_size", 0) > 1 else []
        tokenizer = transformers.TokenizersBackend(
            model_input_names=["input_ids", *types, "attention_mask"],
            tokenizer_object=words,
            model_max_length=POSITIONS,
            **special,
        )
        tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def random_pixels(count: int, height: int = IMAGE_SIDE, width: int = IMAGE_SIDE) -> torch.Tensor:
    """Blobs and not noise, which would average out to the same answer for every image."""
    coarse = torch.from_numpy(np.random.default_rng(count).standard_normal((count, 3, 3, 3), np.float32))
    return torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")


@torch.no_grad()
def _randomise(model: torch.nn.Module) -> None:
    """A model's own start has gates and scales at or near zero, behind which a wrong graph would hide."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if not weight.is_floating_point():
                continue
            if isinstance(module, torch.nn.Embedding) or (weight.dim() > 1 and name != "weight" and len(weight) == 1):
                weight.normal_(0, 0.5)  # tables, class tokens and positions
            elif weight.squeeze().dim() > 1:
                weight.normal_(0, 1 / math.sqrt(weight[0].numel()))
            elif "bias" in name:
                weight.normal_(0, 0.1)
            else:
                weight.uniform_(0.7, 1.3)


@torch.no_grad()
def _settle_batch_norms(model: torch.nn.Module, folder: Path) -> None:
    """On photos as its own processor gives them, as training would have."""
    norms = [module for module in model.modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]
    if not norms or needs_torchvision(folder):
        return
    for norm in norms:
        norm.train().momentum = 1.0
        # With most units on the straight side of their ReLU, a deep random network does not amplify every rounding.
        if norm.bias is not None:
            norm.bias.add_(1.0)
    photos = [open_image(sample.image).resize((96, 96)) for sample in built_in_samples(Kind.IMAGE).samples[:16]]
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    model(pixel_values=processor(photos, return_tensors="pt")["pixel_values"])
    model.eval()


def _save_image_processor(name: str, folder: Path) -> None:
    """Its own, at the small size. One that has none in Transformers' mapping gets ViT's."""
    classes = IMAGE_PROCESSOR_MAPPING_NAMES.get(name) or IMAGE_PROCESSOR_MAPPING_NAMES["vit"]
    if classes.get("pil"):
        settings = json.loads(getattr(transformers, classes["pil"])().to_json_string())
    else:
        settings = _stated_settings(name, classes["torchvision"])
    sizes = [key for key in ("size", "crop_size") if isinstance(settings.get(key), dict)]
    last = "crop_size" if settings.get("do_center_crop") and "crop_size" in sizes else "size"
    scale = IMAGE_SIDE / min(settings[last].values()) if sizes else 1
    for key in sizes:
        settings[key] = {side: round(length * scale) for side, length in settings[key].items()}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings), encoding="utf-8")


def _stated_settings(name: str, class_name: str) -> dict[str, object]:
    """The defaults of a processor that cannot be imported without torchvision, read from its source."""
    module = model_type_to_module_name(name)
    source = Path(transformers.__file__).parent / "models" / module / f"image_processing_{module}.py"
    classes = [item for item in ast.parse(source.read_bytes()).body if isinstance(item, ast.ClassDef)]
    settings: dict[str, object] = {"image_processor_type": class_name}
    for item in next(item for item in classes if item.name == class_name).body:
        if isinstance(item, ast.Assign) and (key := ast.unparse(item.targets[0])) != "valid_kwargs":
            text = ast.unparse(item.value)
            named = text[0].isupper() and text not in ("True", "False", "None")
            settings[key] = operator.attrgetter(text)(transformers.image_utils) if named else ast.literal_eval(text)
    return settings
