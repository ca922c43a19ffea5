"""Choose the tokens to keep of a tokenizer.json, and renumber them.

A text that the alphabets can spell can be split only into tokens that they can spell. All of those are kept, with
their scores or merges, so such a text gets the same tokens as before.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from onnxpress.errors import OnnxpressError
from onnxpress.export.vocabulary.alphabets import Alphabets

Json = dict[str, Any]
NewIds = Mapping[int, int]  # by old id
# Byte-level vocabularies spell a printable Latin-1 byte as itself, and the others as U+0100 and up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {byte: byte for byte in _PRINTABLE} | dict(enumerate(sorted({*range(256)} - {*_PRINTABLE}), 0x100))


def kept_ids(content: Json, alphabets: Alphabets) -> set[int]:
    model = content["model"]
    if model.get("type", "Unigram") not in ("Unigram", "WordPiece", "BPE"):
        raise OnnxpressError(f"Only Unigram, WordPiece and BPE can be trimmed, not {model['type']}. Leave that out.")
    spelled, vocabulary = _speller(content), _vocabulary(model)
    kept = {id for token, id in vocabulary if len(text := spelled(token)) <= 1 or alphabets.spells(text)}
    kept |= {token["id"] for token in content["added_tokens"]}
    if isinstance(model["vocab"], list):  # Unigram derives the cost of an unknown character from the lowest score
        kept |= {min(range(len(model["vocab"])), key=lambda id: model["vocab"][id][1]), model.get("unk_id") or 0}
    return kept


def renumbered(content: Json, new_ids: NewIds) -> Json:
    model = dict(content["model"])
    if isinstance(model["vocab"], list):
        model["vocab"] = [entry for id, entry in enumerate(model["vocab"]) if id in new_ids]
        model["unk_id"] = new_ids.get(model.get("unk_id", -1))
    else:
        model["vocab"] = {token: new_ids[id] for token, id in model["vocab"].items() if id in new_ids}
    if "merges" in model:
        model["merges"] = [merge for merge in model["merges"] if _is_kept(merge, model)]
    added = [token | {"id": new_ids[token["id"]]} for token in content["added_tokens"]]
    padding = content["padding"] | {"pad_id": new_ids[content["padding"]["pad_id"]]}
    post_processor = _renumbered_processor(content["post_processor"], new_ids)
    return content | {"model": model, "added_tokens": added, "padding": padding, "post_processor": post_processor}


def _vocabulary(model: Json) -> Iterator[tuple[str, int]]:
    if isinstance(model["vocab"], list):
        return ((token, id) for id, (token, _) in enumerate(model["vocab"]))
    return ((token, id) for token, id in model["vocab"].items())


def _speller(content: Json) -> Callable[[str], str]:
    """Return a function from a token to the whole characters that it stands for, without its word-boundary marks."""
    model = content["model"]
    prefix, suffix = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
    is_bytes = _is_byte_level(content["pre_tokenizer"]) or _is_byte_level(content["normalizer"])

    def spelled(token: str) -> str:
        bare = token.removeprefix(prefix).removesuffix(suffix)
        if is_bytes and all(ord(character) in _BYTE_OF for character in bare):
            return bare.translate(_BYTE_OF).encode("latin-1").decode(errors="ignore")
        return bare

    return spelled


def _is_byte_level(step: Json | None) -> bool:
    inner = (step or {}).get("pretokenizers") or (step or {}).get("normalizers") or ()
    return step is not None and (step["type"] == "ByteLevel" or any(map(_is_byte_level, inner)))


def _is_kept(merge: str | list[str], model: Json) -> bool:
    left, right = merge.split(" ") if isinstance(merge, str) else merge
    merged = left + right.removeprefix(model.get("continuing_subword_prefix") or "")
    return all(token in model["vocab"] for token in (left, right, merged))


def _renumbered_processor(processor: Json | None, new_ids: NewIds) -> Json | None:
    if processor is None:
        return None
    changed: Json = {key: [processor[key][0], new_ids[processor[key][1]]] for key in ("cls", "sep") if key in processor}
    if "processors" in processor:
        changed["processors"] = [_renumbered_processor(inner, new_ids) for inner in processor["processors"]]
    for name, token in processor.get("special_tokens", {}).items():
        changed.setdefault("special_tokens", {})[name] = token | {"ids": [new_ids[id] for id in token["ids"]]}
    return processor | changed
