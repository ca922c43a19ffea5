"""Merge a PEFT adapter into its base model, in a temporary folder that then serves as an ordinary checkpoint."""

from __future__ import annotations

import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch

from onnxpress.errors import OnnxpressError, first_line, quiet
from onnxpress.export.checkpoints.loading import from_pretrained
from onnxpress.export.checkpoints.quirks import token_table
from onnxpress.export.checkpoints.safetensors_index import weight_files
from onnxpress.export.clues import Clues
from onnxpress.export.exporters import choose_exporter
from onnxpress.export.hub import ADAPTER_CONFIG, Adapter, Checkpoint, find_files
from onnxpress.export.preprocessors import has_tokenizer, load_tokenizer
from onnxpress.export.refusals import refuse_unsupported
from onnxpress.export.sentence_folder import read_sentence_folder
from onnxpress.json_files import read_settings

_HEADS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
_CLASSIFIERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")
_NOT_COPIED = ("adapter_*", "*.safetensors", "*.bin", "*.index.json", "*.pt", "*.pth", "*.onnx")
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges*", "special_tokens*", "added_tokens*", "chat_template*", "*.model")
_Weights = Mapping[str, torch.Tensor]


def merged_checkpoint(adapter: Checkpoint) -> Checkpoint:
    name, settings = adapter.options.model, read_settings(adapter.folder / ADAPTER_CONFIG)
    if "peft_type" not in settings or settings.get("num_virtual_tokens") or settings.get("alora_invocation_tokens"):
        kind = settings.get("peft_type", "not PEFT")
        raise OnnxpressError(f"{name} is an adapter ({kind}) that cannot be merged into weights, as LoRA can.")
    if not has_tokenizer(adapter.folder) and any(
        map(adapter.has_file, ("tokenizer_config.json", "chat_template.jinja"))
    ):
        raise OnnxpressError(
            f"{name} has a tokenizer's settings but no vocabulary. Save the whole tokenizer there with "
            "`save_pretrained`, or remove those settings to use the base model's."
        )
    base = _base(adapter, settings)
    base.fetch_weights()
    base, stored = _without_adapter(base), _adapter_weights(adapter)
    load_base = functools.partial(_base_model, adapter, base, _auto_class(adapter, base, settings), stored)
    try:
        with quiet():
            model = _merged(adapter, load_base(), stored)
    except OnnxpressError:
        raise
    except Exception as error:  # an adapter that does not fit can fail anywhere
        raise OnnxpressError(
            f"PEFT cannot merge {name} into {base.options.model}: {first_line(error)} Check that this is its base."
        ) from error
    temporary = tempfile.TemporaryDirectory(prefix="onnxpress-")
    folder = Path(temporary.name)
    for source in (base, adapter):
        _copy_settings(source, folder, with_tokenizer=source is adapter or not has_tokenizer(adapter.folder))
    with quiet():  # untrained (NaN) weights are left out, so that loading reports them as missing
        model.save_pretrained(folder, state_dict={k: v for k, v in model.state_dict().items() if not v.isnan().any()})

    def load_unmerged() -> Any:
        return peft.PeftModel.from_pretrained(load_base(), str(adapter.folder)).get_base_model().eval()

    return Checkpoint(
        adapter.options, folder, False, adapter=Adapter(adapter, base, load_unmerged), temporary=temporary
    )


def _base(adapter: Checkpoint, settings: Mapping[str, Any]) -> Checkpoint:
    """Find the adapter's base model. One in the adapter's own folder is preferred, as it is in Transformers."""
    own = [*weight_files(adapter.folder)[:1], *weight_files(adapter.folder, "pytorch_model.bin")[:1]]
    if not any(map(adapter.has_file, own)):
        if not (named := settings.get("base_model_name_or_path")):
            raise OnnxpressError(f"{ADAPTER_CONFIG} names no base model. Set base_model_name_or_path in it.")
        revision = None if Path(named).is_dir() else settings.get("revision")
        try:
            base = find_files(dataclasses.replace(adapter.options, model=named, revision=revision))
        except OnnxpressError as error:
            raise OnnxpressError(f"The adapter's base_model_name_or_path in {ADAPTER_CONFIG} fails: {error}") from error
        refuse_unsupported(base)
        return base
    return adapter


def _base_model(adapter: Checkpoint, base: Checkpoint, auto_class: str, stored: _Weights) -> Any:
    """Load the base model with the adapter's head and vocabulary sizes. Weights that the base lacks hold NaN."""
    own = read_settings(adapter.folder / "config.json")
    head: dict[str, Any] = {key: own[key] for key in ("id2label", "label2id", "problem_type") if own.get(key)}
    classes = [len(tensor) for name, tensor in stored.items() if name.endswith(_CLASSIFIERS)]
    if classes and len(head.get("id2label") or base.config.get("id2label") or "01") != classes[0]:
        head = {"num_labels": classes[0]}
    model, missing = from_pretrained(
        base, "the adapter", auto_class, torch.float32, ignore_mismatched_sizes=True, **head
    )
    if isinstance(table := token_table(model), torch.nn.Embedding):
        with torch.random.fork_rng(devices=[]):  # new rows start near the mean, with noise that must be repeatable
            torch.default_generator.manual_seed(0)
            model.resize_token_embeddings(_table_rows(adapter, model, table, stored))
    for name, parameter in model.named_parameters():
        if name in missing:
            parameter.data.fill_(float("nan"))
    return model


def _table_rows(adapter: Checkpoint, model: Any, table: torch.nn.Embedding, stored: _Weights) -> int | None:
    """Return the vocabulary size that the adapter was trained with, or None if that is the base model's."""
    layers = (table, model.get_output_embeddings())
    paths = [path for path, module in model.named_modules(remove_duplicate=False) if module in layers]
    endings = tuple(
        f".{path}{wrap}.weight" for path in paths for wrap in ("", ".base_layer", ".token_adapter.base_layer")
    )
    rows = next((len(tensor) for name, tensor in stored.items() if name.endswith(endings)), None)
    if rows is None and has_tokenizer(adapter.folder):
        rows = max(len(load_tokenizer(adapter)), table.num_embeddings)
    return None if rows == table.num_embeddings else rows


def _merged(adapter: Checkpoint, model: Any, stored: _Weights) -> Any:
    tied = _tied_weights(model)
    tuned = peft.get_peft_model(model, peft.PeftConfig.from_pretrained(str(adapter.folder)))
    report = peft.set_peft_model_state_dict(tuned, dict(stored))
    # PEFT only warns of weights that match no layer, and would then merge nothing.
    unplaced = [key for key in report.unexpected_keys if not _is_spare_copy(key)]
    if unplaced := unplaced + [key for key in report.missing_keys if "lora_" in key]:
        raise OnnxpressError(
            f"The adapter {adapter.options.model} does not fit {type(model).__name__} at {unplaced[0]}. "
            "Name the --task that it was trained for."
        )
    # Merging changes a weight in place, so a change to the head would reach the embedding table that is tied to it.
    for names in _tied_weights(tuned):
        for name in names:
            owner, _, attribute = name.rpartition(".")
            setattr(
                tuned.get_submodule(owner), attribute, torch.nn.Parameter(tuned.get_parameter(name).detach().clone())
            )
    merged = tuned.merge_and_unload()
    weights = [list(map(merged.get_parameter, names)) for names in tied]
    if all(torch.allclose(first, other, 0, 0, equal_nan=True) for first, *others in weights for other in others):
        merged.tie_weights()
    else:
        merged.config.tie_word_embeddings = False
    return merged


def _is_spare_copy(key: str) -> bool:
    """Whether `key` is a duplicate that PEFT saves of a resized table, a trained bias or a tied head's new rows."""
    return any(f".{wrapper}." in key for wrapper in ("modules_to_save", "original_module", "token_adapter"))


def _tied_weights(model: torch.nn.Module) -> list[list[str]]:
    """Return the groups of parameter names that share one tensor."""
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return [group for group in names.values() if len(group) > 1]


def _adapter_weights(adapter: Checkpoint) -> dict[str, torch.Tensor]:
    is_safe = adapter.has_file("adapter_model.safetensors")
    if not is_safe and not adapter.options.allow_pickle:
        raise OnnxpressError(
            f"{adapter.options.model} has no adapter_model.safetensors. If its weights are in adapter_model.bin and "
            "you trust where it came from, pass --allow-pickle."
        )
    adapter.download(["adapter_model.safetensors" if is_safe else "adapter_model.bin", "[0-9]*/model.safetensors"])
    return dict(peft.load_peft_weights(str(adapter.folder), device="cpu"))


def _auto_class(adapter: Checkpoint, base: Checkpoint, settings: Mapping[str, Any]) -> str:
    if sentence := read_sentence_folder(adapter.folder):
        return sentence.auto_class
    if named := _HEADS.get(settings.get("task_type", "")):
        return named
    trained = (settings.get("auto_mapping") or {}).get("base_model_class")
    config = base.config | ({"architectures": [trained]} if trained else {})
    return f"AutoModel{choose_exporter(Clues(adapter.options, base.folder, config)).auto_class}"


def _without_adapter(base: Checkpoint) -> Checkpoint:
    """Copy the base model without the adapter beside it, which Transformers would apply, hiding missing weights."""
    if not (base.folder / ADAPTER_CONFIG).is_file():
        return base
    temporary = tempfile.TemporaryDirectory(prefix="onnxpress-")
    left_out = shutil.ignore_patterns("adapter_*", "checkpoint-*", ".*")
    shutil.copytree(base.folder, temporary.name, ignore=left_out, dirs_exist_ok=True)
    return dataclasses.replace(base, folder=Path(temporary.name), on_hub=False, temporary=temporary)


def _copy_settings(source: Checkpoint, folder: Path, with_tokenizer: bool) -> None:
    """Copy the tokenizer, preprocessor and sentence-transformers files, but not the model's own weights."""
    for path in source.folder.iterdir():
        is_tokenizer = any(map(path.match, _TOKENIZER_FILES))
        if path.is_dir() and path.name[0].isdecimal():
            shutil.copytree(path, folder / path.name, dirs_exist_ok=True)
        elif path.is_file() and not any(map(path.match, _NOT_COPIED)) and (with_tokenizer or not is_tokenizer):
            shutil.copyfile(path, folder / path.name)
