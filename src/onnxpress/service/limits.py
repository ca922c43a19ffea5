"""The limits on request size, response size and queue length."""

from __future__ import annotations

from dataclasses import dataclass

from onnxpress.errors import check_range
from onnxpress.runtime.media.audio import MAX_STREAMED_MINUTES
from onnxpress.service.refusals import RefusalError

_BODIES_IN_HAND = 8  # how many bodies of the largest size may be held; this bounds the memory of waiting requests
_USUAL_BODY = 25_000_000  # the other limits grow in step with a --max-body above this


@dataclass(frozen=True)
class Limits:
    max_body: int  # bytes in one request
    max_inputs: int  # in one request
    max_queue: int  # requests that are waiting or running
    batch_tokens: int  # 0 runs each request by itself
    max_json_items: int  # this and the following limits are per request
    max_pixels: int
    max_audio_seconds: int
    max_answer: int  # bytes

    @classmethod
    def of(cls, max_body: int, max_inputs: int, max_queue: int, batch_tokens: int, takes_arrays: bool) -> Limits:
        check_range(max_body, "--max-body", 1, 10**10)
        check_range(max_inputs, "--max-inputs", 1, 10**6)
        check_range(max_queue, "--max-queue", 1, 10**6)
        check_range(batch_tokens, "--batch-tokens", 0, 10**6)
        scale = max(max_body / _USUAL_BODY, 1)
        items = 2_500_000 if takes_arrays else 200_000  # a body full of real floats, or 100 fields for each input
        decoded = (items, 1_000_000_000, 60 * MAX_STREAMED_MINUTES, 200_000_000)
        return cls(max_body, max_inputs, max_queue, batch_tokens, *(int(scale * limit) for limit in decoded))

    @property
    def bytes_in_hand(self) -> int:
        return _BODIES_IN_HAND * self.max_body

    def refuse_many_inputs(self, count: int) -> None:
        if count > self.max_inputs:
            raise RefusalError(413, f"A request may have at most {self.max_inputs:,} inputs. Split it.")

    def refuse_many_items(self, json: bytes) -> None:
        """Limit a body's JSON items before parsing it, since the three bytes of an empty list take 80 once parsed."""
        if len(json) <= self.max_json_items // 3 or _items(json) + json.count(b'"') // 4 <= self.max_json_items:
            return
        unescaped = json.replace(b"\\\\", b"").replace(b'\\"', b"")
        has_many_texts = unescaped.count(b'"') > 2 * self.max_json_items
        if has_many_texts or _items(b"".join(unescaped.split(b'"')[::2])) > self.max_json_items:
            raise RefusalError(413, f"A body may have at most {self.max_json_items:,} JSON items. Split the request.")

    def refuse_large_answer(self, size: int, of_others: int) -> None:
        if size > self.max_answer:
            raise RefusalError(413, f"An answer may have at most {self.max_answer:,} bytes. Split the request.")
        if of_others > self.max_answer and size > self.max_body:
            raise RefusalError(429, "The queue is full of large answers. Try again shortly.")


def _items(json: bytes) -> int:
    """Estimate the number of JSON items. A list or an object counts as three, for the time and memory that it takes."""
    return json.count(b",") + 3 * (json.count(b"[") + json.count(b"{"))
