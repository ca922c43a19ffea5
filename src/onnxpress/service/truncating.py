"""The fields by which text-embeddings-inference's requests control truncation."""

from __future__ import annotations

from typing import Any

from pydantic import Field

from onnxpress.errors import OnnxpressError
from onnxpress.service.bodies import Body
from onnxpress.service.pool import Answered, Pool
from onnxpress.service.refusals import RefusalError


class TruncatingBody(Body):
    truncate: bool | None = Field(None, description="If false, a text that is too long is refused.")
    truncation_direction: str | None = Field(None, description="Only the model's own is accepted.")
    prompt_name: str | None = Field(None, description="One of the model's named prompts.")

    def refuse_other_direction(self, pool: Pool) -> None:
        text = pool.processor.text_settings
        direction = "left" if text and text.truncate_left else "right"
        if self.truncation_direction and self.truncation_direction.lower() != direction:
            raise OnnxpressError(f"This model truncates on the {direction}. Leave out `truncation_direction`.")

    def refuse_unwanted_cuts(self, answered: Answered[Any]) -> None:
        if self.truncate is False and answered.truncated:
            raise RefusalError(413, "A text is too long for the model. Shorten it, or set `truncate` to true.")
