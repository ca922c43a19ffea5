"""OpenAI's /v1/audio/transcriptions route."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import Annotated, Literal

from fastapi import APIRouter, Form, UploadFile
from pydantic import Field
from starlette.responses import PlainTextResponse, Response

from onnxpress.call import Call
from onnxpress.errors import OnnxpressError
from onnxpress.results import Segment
from onnxpress.service.bodies import Body, ModelName, json_response
from onnxpress.service.pool import Pool


class TranscriptionRequest(Body):
    file: UploadFile = Field(description="FLAC, M4A, MP3, MP4, MPEG, Ogg, WAV, WebM and more.")
    model: ModelName = None
    language: str | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: float = 0
    prompt: str | None = Field(None, description="Not supported.")
    stream: bool = Field(False, description="Not supported.")
    granularities: list[Literal["segment"]] = Field([], alias="timestamp_granularities[]")


def routes(pool: Pool, name: str) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/audio/transcriptions")
    async def transcriptions(
        request: Annotated[TranscriptionRequest, Form(media_type="multipart/form-data")],
    ) -> Response:
        """Transcribe a recording. Each segment is one chunk of the recording, which ends at a pause."""
        if request.prompt or request.stream:
            raise OnnxpressError("`prompt` and `stream` are not supported. Leave them out.")
        # Clients name the language as a matter of course, also to a model that has only one.
        language = request.language if pool.processor.settings.languages else None
        call = Call(language=language or None, temperature=request.temperature or None)
        (prediction,) = (await pool.answer([await request.file.read()], call, lambda item: item)).parts
        text, segments = (prediction.text or "").strip(), prediction.segments
        if prediction.truncated and segments is None:
            raise OnnxpressError("This bundle transcribes only the start of so long a recording. Build it again.")
        # OpenAI's protocol cannot say that a transcript is incomplete, so that goes into a field and a header of ours.
        mark = {"truncated": True} if prediction.truncated else {}
        headers = {"X-Truncated": "true"} if prediction.truncated else {}
        if request.response_format == "json":
            return json_response({"text": text, **mark})
        if request.response_format == "text":
            return PlainTextResponse(f"{text}\n", headers=headers)
        if segments is None:
            raise OnnxpressError("This bundle gives no timestamps. Ask for `json` or `text`, or build it again.")
        if request.response_format != "verbose_json":
            return PlainTextResponse(_subtitles(segments, request.response_format == "vtt"), headers=headers)
        listed = [{"id": n, "start": s.start, "end": s.end, "text": s.text} for n, s in enumerate(segments)]
        facts = {"task": "transcribe", "language": request.language or "", "duration": segments[-1].end}
        return json_response({**facts, "text": text, "segments": listed, **mark})

    return router


def _subtitles(segments: Sequence[Segment], is_vtt: bool) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}".replace(".", "." if is_vtt else ",")

    cues = []
    for number, segment in enumerate(segments, 1):
        words = " ".join(segment.text.split())
        words = html.escape(words, quote=False) if is_vtt else words
        cues.append(f"{number}\n{clock(segment.start)} --> {clock(segment.end)}\n{words}\n\n")
    return ("WEBVTT\n\n" if is_vtt else "") + "".join(cues)
