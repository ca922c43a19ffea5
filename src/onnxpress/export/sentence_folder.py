"""Read the settings of a folder that sentence-transformers saved. A setting that is not supported is refused."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxpress.errors import OnnxpressError, unknown_choice
from onnxpress.export.source import SourceOptions
from onnxpress.json_files import read_json, read_settings
from onnxpress.runtime.processors.tokenization import TextSettings

MODULES, MODEL_SETTINGS = "modules.json", "config_sentence_transformers.json"
DENSE, CROSS_ENCODER, SPARSE, MULTI_VECTOR = (
    "SentenceTransformer",
    "CrossEncoder",
    "SparseEncoder",
    "MultiVectorEncoder",
)
# In the order in which sentence-transformers concatenates their vectors.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_NAMES = ("module_input_name", "module_output_name")
_MODULE_KEYS: dict[str, Collection[str]] = {
    "Pooling": (*POOLING_FLAGS, "pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"),
    "Dense": ("in_features", "out_features", "bias", "activation_function", "use_residual", *_NAMES),
    "Normalize": _NAMES,
    "LayerNorm": ("dimension",),
    "Dropout": ("dropout",),
    "LogitScore": ("true_token_id", "false_token_id", "module_input_name"),
    "SpladePooling": (
        "pooling_strategy",
        "activation_function",
        "embedding_dimension",
        "word_embedding_dimension",
        "chunk_size",
    ),
    "MultiVectorMask": ("skiplist_words", "skiplist_tasks", "keep_only_token_ids"),
}
_POOLED = ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout", "LogitScore")
_MODULES_OF = {
    DENSE: _POOLED,
    CROSS_ENCODER: _POOLED,
    SPARSE: ("SpladePooling",),
    MULTI_VECTOR: ("Dense", "Normalize", "MultiVectorMask"),
}
_ROLE_KEYS = ("query_length", "document_length", "query_expansion")
_MODEL_KEYS = (
    *("model_type", "prompts", "default_prompt_name", "truncate_dim", "activation_fn"),
    *("__version__", "requirements", "similarity_fn_name", "keep_in_fp32_modules"),  # these change no answer
)
_TOKENIZER_KEYS = ("padding_side", "truncation_side", "model_max_length")
_LOADING_KEYS = ("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "use_fast")
_TRANSFORMER_KEYS = (
    *("transformer_task", "modality_config", "module_output_name", "max_seq_length", "do_lower_case", "unpad_inputs"),
    *("processing_kwargs", "model_args", "model_kwargs", "tokenizer_args", "processor_kwargs"),
)
_TASKS = {  # for each transformer_task: the Transformers class, its output, and that output's feature name
    "feature-extraction": ("AutoModel", "last_hidden_state", "token_embeddings"),
    "sequence-classification": ("AutoModelForSequenceClassification", "logits", "scores"),
    "fill-mask": ("AutoModelForMaskedLM", "logits", "token_embeddings"),
    "text-generation": ("AutoModelForCausalLM", "logits", "causal_logits"),
}
_ACTIVATIONS = {"Identity": "identity", "Sigmoid": "sigmoid", "Tanh": "tanh"}


@dataclass(frozen=True)
class SentenceModule:
    """A sentence-transformers module that follows the Transformer, such as Pooling or Dense."""

    kind: str
    path: str  # within the folder
    config: Mapping[str, Any]


@dataclass(frozen=True)
class SentenceFolder:
    folder: Path
    kind: str  # the class that saved it
    auto_class: str
    output: str  # the output of the Transformers model that the modules read
    feature: str  # what the modules call that output
    steps: tuple[SentenceModule, ...]
    truncate_dim: int | None
    tokenizer: Mapping[str, Any]  # attributes that override the tokenizer's own
    text: Mapping[str, Any]  # fields of `TextSettings`
    max_active_dims: int | None
    roles: Mapping[str, Any]  # how queries and documents differ

    @property
    def is_cross_encoder(self) -> bool:
        return self.kind == CROSS_ENCODER


def sentence_kind(folder: Path) -> str | None:
    return (
        str(read_settings(folder / MODEL_SETTINGS).get("model_type", DENSE)) if (folder / MODULES).is_file() else None
    )


def read_sentence_folder(folder: Path) -> SentenceFolder | None:
    if (kind := sentence_kind(folder)) is None:
        return None
    if kind not in _MODULES_OF:
        raise OnnxpressError(f"This is a {kind} model, and only {', '.join(_MODULES_OF)} are supported.")
    model = _settings(folder / MODEL_SETTINGS, (*_MODEL_KEYS, *["max_active_dims"] * (kind == SPARSE)), True)
    steps = _steps(folder, _MODULES_OF[kind])
    path = next(iter(sorted(folder.glob("sentence_*_config.json"))), folder / "sentence_bert_config.json")
    own = _settings(path, _TRANSFORMER_KEYS + _ROLE_KEYS * (kind == MULTI_VECTOR), ignoring_empty=True)
    if (task := own.get("transformer_task", "feature-extraction")) not in _TASKS or (
        task == "fill-mask" and kind != SPARSE
    ):
        raise _refusal(path, f"transformer_task {task}")
    auto_class, output, feature = _TASKS[task]
    modalities = own.get("modality_config") or {"text": {"method": "forward", "method_output_name": output}}
    modality = modalities.get("message") or modalities.get("text") or {}
    if modality.get("method") != "forward" or not isinstance(modality.get("method_output_name"), str):
        raise _refusal(path, "modality_config, which must call forward on text")
    processing = _only(own.get("processing_kwargs") or {}, ("text", "chat_template"), path, True)
    text_options = _only(processing.get("text") or {}, ("max_length",), path)
    switches = ("add_generation_prompt", "enable_thinking")
    chat_variables = _only(processing.get("chat_template") or {}, switches, path)
    _only(own.get("model_args") or own.get("model_kwargs") or {}, _LOADING_KEYS, path)
    given = own.get("tokenizer_args") or own.get("processor_kwargs") or {}
    tokenizer = {
        k: v for k, v in _only(given, (*_TOKENIZER_KEYS, *_LOADING_KEYS), path).items() if k in _TOKENIZER_KEYS
    }
    if length := text_options.get("max_length") or tokenizer.get("model_max_length") or own.get("max_seq_length"):
        tokenizer["model_max_length"] = length
    if task == "text-generation":
        tokenizer["padding_side"] = "left"
    prompts = {name: prompt or "" for name, prompt in (model.get("prompts") or {}).items()}
    text = {
        "lower_case": bool(own.get("do_lower_case")),
        "prompts": prompts,
        "prefix": prompts.get(model.get("default_prompt_name"), ""),
        "pools_prompt": "message" in modalities or all(step.config.get("include_prompt", True) for step in steps),
        "message_format": modalities["message"].get("format", "flat") if "message" in modalities else None,
        "chat_variables": chat_variables,
    }
    return SentenceFolder(
        folder,
        kind,
        auto_class,
        modality["method_output_name"],
        own.get("module_output_name") or feature,
        steps,
        model.get("truncate_dim"),
        tokenizer,
        text,
        model.get("max_active_dims"),
        {key: own.get(key) for key in _ROLE_KEYS},
    )


def with_sentence_settings(text: TextSettings, sentence: SentenceFolder | None, options: SourceOptions) -> TextSettings:
    """Return `text` with the folder's prompts and settings applied, and then --prompts and --prompt-name."""
    text = dataclasses.replace(text, **sentence.text) if sentence else text
    prompts = {**text.prompts, **(options.prompts or {})}
    if options.prompt_name is not None and options.prompt_name not in prompts:
        raise unknown_choice("prompt name", options.prompt_name, prompts or ["none yet; name some with --prompts"])
    prefix = text.prefix if options.prompt_name is None else prompts[options.prompt_name]
    pools_prompt = text.pools_prompt or not any(prompts.values())
    return dataclasses.replace(text, prompts=prompts, prefix=prefix, pools_prompt=pools_prompt)


def ranker_activation(folder: Path, config: Mapping[str, Any], outputs: int) -> str:
    """Return the name of the activation that CrossEncoder.predict applies to the logits."""
    named = (
        read_settings(folder / MODEL_SETTINGS).get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if not named:
        return "sigmoid" if outputs == 1 else "identity"
    if not named.startswith("torch.") or named.rpartition(".")[2] not in _ACTIVATIONS:
        raise OnnxpressError(f"The ranker's activation_fn is {named}. Only {', '.join(_ACTIVATIONS)} are supported.")
    return _ACTIVATIONS[named.rpartition(".")[2]]


def library_mode(pooling: str) -> str:
    """Return sentence-transformers' name for a value of --pooling."""
    return "lasttoken" if pooling == "last" else pooling


def pooling_modes(config: Mapping[str, Any]) -> list[str]:
    stated = config.get("pooling_mode") or [mode for key, mode in POOLING_FLAGS.items() if config.get(key)]
    return [stated] if isinstance(stated, str) else list(stated)


def _steps(folder: Path, known: Collection[str]) -> tuple[SentenceModule, ...]:
    try:
        listed = [(str(item["type"]), str(item["path"]), item.get("kwargs")) for item in read_json(folder / MODULES)]
    except (TypeError, KeyError, AttributeError):
        raise OnnxpressError(f"{MODULES} is not a list of modules. Save the model again.") from None
    steps = []
    for number, (name, path, keywords) in enumerate(listed):
        if ".." in Path(path).parts or Path(path).is_absolute():
            raise OnnxpressError(f"{MODULES} names {path}, which is outside the model's folder.")
        kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
        if number == 0 and kind in ("Transformer", "MLMTransformer") and folder / path == folder and not keywords:
            continue
        if number == 0 or kind not in known or keywords:
            raise OnnxpressError(
                f"The sentence-transformers module {kind} in {path or 'the folder'} is not supported: only a "
                f"Transformer at the folder's top is, followed by {', '.join(known)}."
            )
        config = _settings(folder / path / "config.json", _MODULE_KEYS[kind]) if path else {}
        if kind == "Dense" and not str(config.get("activation_function", "torch.nn.")).startswith("torch.nn."):
            raise _refusal(folder / path / "config.json", f"activation_function {config['activation_function']}")
        steps.append(SentenceModule(kind, path, config))
    return tuple(steps)


def _settings(path: Path, known: Collection[str], ignoring_empty: bool = False) -> dict[str, Any]:
    return _only(read_settings(path), known, path, ignoring_empty)


def _only(settings: dict[str, Any], known: Collection[str], path: Path, ignoring_empty: bool = False) -> dict[str, Any]:
    idle: tuple[object, ...] = (None, {}, []) if ignoring_empty else (None,)
    if unknown := [key for key, value in settings.items() if key not in known and value not in idle]:
        raise _refusal(path, ", ".join(unknown))
    return settings


def _refusal(path: Path, setting: str) -> OnnxpressError:
    name = f"{path.parent.name}/{path.name}" if path.name == "config.json" else path.name
    return OnnxpressError(
        f"{name} sets {setting}. onnxpress does not support that, and it could change the answers. "
        "If it does not, remove it from a copy of the model's folder."
    )
