"""OpenAI's /v1/chat/completions route, with optional streaming as server-sent events."""

from __future__ import annotations

import asyncio
import dataclasses
import json
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response, StreamingResponse

from onnxpress.call import Call
from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction
from onnxpress.runtime.processors.chat import ChatTemplate
from onnxpress.runtime.processors.generation import GeneratingProcessor
from onnxpress.service.bodies import Body, Items, ModelName, json_response
from onnxpress.service.pool import Answered, Pool


class TextPart(Body):
    ignored = ("cache_control",)
    type: Literal["text"]
    text: str


class Message(Body):
    ignored = ("annotations", "refusal")  # clients send a reply back as they got it
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[TextPart]
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = Field(None, max_length=0)
    function_call: None = None


class StreamOptions(Body):
    ignored = ("include_obfuscation",)
    include_usage: bool | None = None


class ChatRequest(Body):
    ignored = (
        *Body.ignored,
        "store",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "parallel_tool_calls",
    )
    messages: Items[Message] = Field(min_length=1)
    model: ModelName = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    stop: str | Items[str] | None = None
    seed: int | None = None
    reasoning_effort: str | None = Field(None, description="For a model whose chat template reads it.")
    # OpenAI has no such fields, but other servers for open models do.
    top_k: int | None = None
    min_p: float | None = None
    num_beams: int | None = None
    repetition_penalty: float | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # These would change the answer, so they are refused and not ignored, unless they ask for nothing.
    n: Literal[1] | None = None
    frequency_penalty: float | None = Field(None, ge=0, le=0)
    presence_penalty: float | None = Field(None, ge=0, le=0)
    logprobs: Literal[False] | None = None
    logit_bias: dict[str, Any] | None = Field(None, max_length=0)
    tools: list[Any] | None = Field(None, max_length=0)
    tool_choice: Literal["none", "auto"] | None = None
    top_logprobs: Literal[0] | None = None
    modalities: list[Literal["text"]] | None = None
    functions: list[Any] | None = Field(None, max_length=0)
    response_format: dict[Literal["type"], Literal["text"]] | None = None


def routes(pool: Pool, name: str) -> APIRouter:
    router, processor = APIRouter(), pool.processor
    assert isinstance(processor, GeneratingProcessor)

    @router.post("/v1/chat/completions")
    async def chat_completions(request: ChatRequest) -> Response:
        """Generate the next message of a conversation. Omitted options follow the model's generation_config.json."""
        if processor.tokenizer.template is None:
            raise OnnxpressError("This model has no chat template that works. Send plain texts to /predict.")
        conversation = [_turn(message) for message in request.messages]
        call = Call(
            chat_template_kwargs=_template_variables(request, processor.tokenizer.template),
            num_beams=request.num_beams,
            min_p=request.min_p,
            max_new_tokens=request.max_completion_tokens or request.max_tokens,
            temperature=request.temperature,
            top_k=request.top_k,
            top_p=request.top_p,
            repetition_penalty=request.repetition_penalty,
            stop=request.stop,
            seed=request.seed,
        )
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.model or name}
        if request.stream:
            with_usage = bool(request.stream_options and request.stream_options.include_usage)
            return await _streamed(pool, conversation, call, head | {"object": "chat.completion.chunk"}, with_usage)
        answered = await pool.answer([conversation], call, lambda item: item)
        prediction = answered.parts[0]
        message = {"role": "assistant", "content": prediction.text}
        choice = {"index": 0, "message": message, "finish_reason": prediction.finish_reason, "logprobs": None}
        return json_response(head | {"object": "chat.completion", "choices": [choice], "usage": _usage(answered)})

    return router


def _turn(message: Message) -> dict[str, str | None]:
    """Convert a message for the chat template. Text parts are joined by a space, as in Transformers' server."""
    content = message.content if isinstance(message.content, str) else " ".join(part.text for part in message.content)
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content, "name": message.name, "reasoning_content": message.reasoning_content}


def _template_variables(request: ChatRequest, template: ChatTemplate) -> dict[str, Any] | None:
    if request.reasoning_effort is None:
        return request.chat_template_kwargs
    if "reasoning_effort" not in template.variable_names:
        raise OnnxpressError(
            "This model's chat template does not read `reasoning_effort`. Leave it out, or set the template's own "
            "switch in `chat_template_kwargs`."
        )
    return {**(request.chat_template_kwargs or {}), "reasoning_effort": request.reasoning_effort}


def _usage(answered: Answered[Prediction]) -> dict[str, int]:
    written = answered.parts[0].new_tokens or 0
    return {"prompt_tokens": answered.tokens, "completion_tokens": written, "total_tokens": answered.tokens + written}


async def _streamed(
    pool: Pool, conversation: object, call: Call, head: Mapping[str, object], with_usage: bool
) -> Response:
    loop, pieces = asyncio.get_running_loop(), asyncio.Queue[str | None]()

    def on_text(number: int, piece: str) -> None:
        loop.call_soon_threadsafe(pieces.put_nowait, piece)

    def on_done(task: asyncio.Task[Answered[Prediction]]) -> None:
        pieces.put_nowait(None)
        if not task.cancelled():
            task.exception()  # marks it as seen, in case nobody is left to read it

    def event(delta: Mapping[str, str], finish_reason: str | None = None) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason, "logprobs": None}
        return f"data: {json.dumps({**head, 'choices': [choice]})}\n\n"

    task = asyncio.create_task(
        pool.answer([conversation], dataclasses.replace(call, on_text=on_text), lambda item: item)
    )
    task.add_done_callback(on_done)
    try:
        first = await pieces.get()
    except asyncio.CancelledError:  # the client has gone
        task.cancel()
        raise
    if first is None:
        task.result()  # a bad request still gets its own status, since nothing has been sent yet

    async def events() -> AsyncIterator[str]:
        try:
            yield event({"role": "assistant", "content": first or ""})
            while first is not None and (piece := await pieces.get()) is not None:
                if piece:
                    yield event({"content": piece})
            answered = task.result()
            yield event({}, answered.parts[0].finish_reason)
            if with_usage:
                yield f"data: {json.dumps({**head, 'choices': [], 'usage': _usage(answered)})}\n\n"
            yield "data: [DONE]\n\n"
        except OnnxpressError as error:
            yield f"data: {json.dumps({'error': {'message': str(error), 'type': 'server_error'}})}\n\n"
        finally:
            task.cancel()

    return StreamingResponse(events(), media_type="text/event-stream", headers={"Cache-Control": "no-store"})
