"""A transcript, from a model that names a token or a blank for each frame of a recording."""

from __future__ import annotations

from onnxpress.results import Prediction
from onnxpress.samples.sample import Kind
from onnxpress.tasks.scoring import same_label
from onnxpress.tasks.task import Answer, Task, Usage, Vocabulary
from onnxpress.tasks.transcripts import word_error_rate


def _transcribe(answer: Answer, vocabulary: Vocabulary) -> str:
    return vocabulary.text(answer.values.argmax(-1).tolist())


TASK = Task(
    "automatic-speech-recognition",
    Kind.AUDIO,
    "AutoModelForCTC",
    outputs=("logits",),
    read=lambda outputs, tokens, vocabulary: outputs["logits"],
    predict=lambda answer, vocabulary: Prediction(text=_transcribe(answer, vocabulary)),
    measure="frame agreement",
    agreement=same_label,
    budget=0.98,  # a letter that moves by one frame counts against it, and changes no word
    usage=Usage('["speech.wav"]', "text"),
    heads=("ForCTC",),
    scorer=word_error_rate(_transcribe),
)
