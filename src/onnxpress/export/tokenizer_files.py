"""Rewrite a bundle's tokenizer files, so that other loaders pad and truncate as `run` does."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from onnxpress.json_files import read_settings, write_json
from onnxpress.runtime.processors.tokenization import TextSettings

# Left by the tokenizer's last call, or by how it was loaded. fastembed would cut texts to `max_length`.
_LEFTOVERS = (
    "max_length",
    "max_len",
    "stride",
    "truncation_strategy",
    "pad_to_multiple_of",
    "is_local",
    "local_files_only",
    "special_tokens_map_file",
    "tokenizer_file",
)
_TOKENIZER_OUTPUTS = ("input_ids", "token_type_ids", "attention_mask")


def settle_tokenizer(bundle: Path, text: TextSettings, inputs: Sequence[str], fixed_length: bool = False) -> None:
    """Rewrite the tokenizer files for a graph with these `inputs`. `fixed_length` pads every text to the maximum."""
    _store_lengths(bundle / "tokenizer.json", text, fixed_length)
    path = bundle / "tokenizer_config.json"
    config = {key: value for key, value in read_settings(path).items() if key not in _LEFTOVERS}
    config["model_max_length"] = text.max_length
    config["padding_side"] = "left" if text.pad_left else "right"
    config["truncation_side"] = "left" if text.truncate_left else "right"
    if (template := bundle / "chat_template.jinja").is_file():  # Transformers.js looks for it only here
        config["chat_template"] = template.read_text(encoding="utf-8")
    # ONNX Runtime refuses token types that the graph lacks, and Optimum fills in zeros for any that are left out.
    if "input_ids" in inputs:
        config["model_input_names"] = [name for name in _TOKENIZER_OUTPUTS if name in inputs]
    # Transformers 5 reads both spellings of these two, and Transformers 4 fails on the new ones.
    if config.get("tokenizer_class", "TokenizersBackend") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    write_json(path, dict(sorted(config.items())))
    if (bundle / "modules.json").is_file():  # text-embeddings-inference takes its length from here alone
        path = bundle / "sentence_bert_config.json"
        write_json(path, read_settings(path) | {"max_seq_length": text.max_length})


def _store_lengths(path: Path, text: TextSettings, fixed_length: bool) -> None:
    """Overwrite padding and truncation, which are often left from training: all-MiniLM-L6-v2 has both at 128."""
    stored = path.read_text(encoding="utf-8")
    content = json.loads(stored)  # edited as JSON, since saving it again could move it to a newer format
    content["truncation"] = {
        "direction": "Left" if text.truncate_left else "Right",
        "max_length": text.max_length,
        "strategy": "LongestFirst",
        "stride": 0,
    }
    content["padding"] = {
        "strategy": {"Fixed": text.max_length} if fixed_length else "BatchLongest",
        "direction": "Left" if text.pad_left else "Right",
        "pad_to_multiple_of": None,
        "pad_id": text.pad_id,
        "pad_type_id": 0,
        "pad_token": Tokenizer.from_str(stored).id_to_token(text.pad_id) or "",
    }
    path.write_bytes(json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode())
