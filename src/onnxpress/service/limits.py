"""How much a service takes on."""

from __future__ import annotations

from dataclasses import dataclass

from onnxpress.errors import check_range

_BODIES_IN_HAND = 8  # of the largest size; this bounds the memory that waiting requests take


@dataclass(frozen=True)
class Limits:
    max_body: int  # bytes in one request
    max_inputs: int  # in one request
    max_queue: int  # requests in hand, the running ones included
    batch_tokens: int  # 0 runs each request by itself

    def __post_init__(self) -> None:
        check_range(self.max_body, "--max-body", 1, 10**10)
        check_range(self.max_inputs, "--max-inputs", 1, 10**6)
        check_range(self.max_queue, "--max-queue", 1, 10**6)
        check_range(self.batch_tokens, "--batch-tokens", 0, 10**6)

    @property
    def bytes_in_hand(self) -> int:
        return _BODIES_IN_HAND * self.max_body
