"""Working example requests for each route, which the /docs page shows."""

from __future__ import annotations

import base64
import io
import wave
from typing import Any

import numpy as np

from onnxpress.runtime.model import Opened
from onnxpress.runtime.processors.audio import noise
from onnxpress.runtime.processors.image import dummy_image
from onnxpress.runtime.references import read_references
from onnxpress.runtime.sample import Kind

_TEXTS, _QUERY = ["Oslo is the capital of Norway.", "Cats sleep a lot."], "Where is Oslo?"
_RATE = 8000
PROTOCOL_EXAMPLES: dict[str, dict[str, Any]] = {
    "/v1/embeddings": {"input": _TEXTS},
    **{path: {"inputs": _TEXTS} for path in ("/embed", "/embed_sparse")},
    **{path: {"query": _QUERY, "documents": _TEXTS} for path in ("/rerank", "/v1/rerank", "/v2/rerank")},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": _QUERY}], "max_tokens": 40},
}


def predict_example(model: Opened) -> dict[str, Any]:
    processor = model.processor
    length = {"max_new_tokens": 40} if processor.generates else {}
    match processor.task.kind:
        case Kind.PAIR:
            return {"inputs": _TEXTS, "query": _QUERY}
        case Kind.IMAGE:
            dummy_image((12, 12)).save(picture := io.BytesIO(), "PNG")
            return {"inputs": [base64.b64encode(picture.getvalue()).decode()], **length}
        case Kind.AUDIO:
            return {"inputs": [base64.b64encode(_wav()).decode()], **length}
        case Kind.FEED:
            return {"inputs": [{name: array.tolist() for name, array in _feed(model).items()}]}
    if processor.task.name == "fill-mask" and processor.text_settings:
        return {"inputs": [f"Oslo is the {processor.text_settings.mask_token} of Norway."]}
    return {"inputs": _TEXTS[:1], **length}


def _wav() -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 1, _RATE, 0, "NONE", ""))
        sound.writeframes((128 + 127 * noise(0.1, _RATE).waveform).astype(np.uint8).tobytes())
    return file.getvalue()


def _feed(model: Opened) -> dict[str, Any]:
    """Return the smallest of the bundle's reference inputs, or zeros for an unchecked bundle, which has none."""
    if feeds := [sample.feed for sample, _ in read_references(model.bundle.folder) if sample.feed]:
        return dict(min(feeds, key=lambda feed: sum(array.size for array in feed.values())))
    ports = getattr(model.run, "inputs", {}).items()
    return {name: np.zeros([d if isinstance(d, int) else 1 for d in port.shape], port.dtype) for name, port in ports}
