"""CTC models, from a tiny checkpoint to transcripts, held to Transformers itself."""

import json

import numpy as np
import pytest
import torch
import transformers
from tiny_models import command
from tiny_senses import save_wav2vec2

import onnxpress
from onnxpress.call import Call
from onnxpress.data.built_in import built_in_samples
from onnxpress.export.opening import open_source
from onnxpress.export.source import SourceOptions
from onnxpress.runtime.fused.kernels.compiler import why_unavailable
from onnxpress.runtime.media.audio import open_audio
from onnxpress.runtime.sample import Kind

CLIPS = [sample.audio for sample in built_in_samples(Kind.AUDIO).samples]


def transcripts(folder, clips):
    processor = transformers.Wav2Vec2Processor.from_pretrained(folder)
    model = transformers.AutoModelForCTC.from_pretrained(folder)
    inputs = [processor(open_audio(clip).waveform, sampling_rate=16000, return_tensors="pt") for clip in clips]
    with torch.no_grad():
        return [" ".join(processor.decode(model(**one).logits[0].argmax(-1)).split()) for one in inputs]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = save_wav2vec2(tmp_path_factory.mktemp("speech") / "model", masked=True)
    data = [{"audio": clip, "text": text} for clip, text in zip(CLIPS, transcripts(folder, CLIPS), strict=True)]
    return folder, onnxpress.build(folder, folder.parent / "out", precision="fp32,int8", data=data * 2, samples=16)


def test_a_padded_batch_gives_each_recording_its_own_transcript(built):
    folder, result = built
    assert (result.task, result.passed) == ("automatic-speech-recognition", True)
    assert [check.passed for check in result.checks] == [True] * 4
    model = onnxpress.load(result.bundle, precision="fp32")
    assert [prediction.text for prediction in model(CLIPS[:5])] == transcripts(folder, CLIPS[:5])
    score = result.files[0].fidelity.score
    assert (score.measure, score.before, score.after, score.samples) == ("word error rate", 0, 0, 8)


def test_a_recording_is_a_path_or_bytes_or_an_array_with_its_rate(built):
    model, waveform = onnxpress.load(built[1].bundle), open_audio(CLIPS[0]).waveform
    forms = [str(CLIPS[0]), CLIPS[0].read_bytes(), {"array": waveform, "sampling_rate": 16000}]
    assert len({model(form)[0].text for form in forms}) == 1
    for inputs, options, cause in (
        (waveform, {}, "no sampling rate"),
        ("", {}, "empty"),
        (np.float32(1), {}, "not a recording"),
        (CLIPS[0], {"labels": "a,b"}, "Leave out --labels"),
    ):
        with pytest.raises(onnxpress.OnnxpressError, match=cause):
            model(inputs, **options)


def test_the_bundle_runs_verifies_and_is_timed(built, capsys):
    folder, result = built
    finished = command(capsys, "run", result.bundle, CLIPS[0], "--precision", "fp32", "--json")
    assert json.loads(finished.out)[0]["text"] == transcripts(folder, CLIPS[:1])[0]
    assert onnxpress.verify(result.bundle).passed
    assert onnxpress.verify(folder, result.bundle, samples=3, min_agreement=0.9).passed
    timed = onnxpress.bench(
        result.bundle / "onnx/model.onnx", batch_sizes=[2], lengths=[1, 32], seconds=0, ragged=False
    )
    assert (len(timed.timings), timed.notes) == (2, ())


@pytest.mark.parametrize(("options", "notes"), [({"lower_case": True}, 0), ({"masked": True, "norm": "group"}, 1)])
def test_a_model_that_padding_would_change_takes_no_mask(tmp_path, options, notes):
    source = open_source(SourceOptions(str(save_wav2vec2(tmp_path, **options))))
    assert ([spec.name for spec in source.inputs], len(source.notes)) == (["input_values"], notes)
    predictions = source.processor.predict(source.run, built_in_samples(Kind.AUDIO).samples[:2], Call(batch_size=32))
    assert [prediction.text for prediction in predictions] == transcripts(tmp_path, CLIPS[:2])


@pytest.mark.skipif(bool(why_unavailable()), reason="no kernel runs on this machine")
@pytest.mark.parametrize("masked", [False, True])
def test_its_transformer_layers_run_in_the_fused_engine(tmp_path, masked):
    result = onnxpress.build(save_wav2vec2(tmp_path / "m", masked), tmp_path / "out", samples=8, min_agreement=0.5)
    (file,) = result.files
    assert result.passed and file.fused.passed and file.fused_layers == (1, 1)


def test_a_model_that_cannot_transcribe_is_refused(tmp_path):
    folder = save_wav2vec2(tmp_path, head="Wav2Vec2Model")
    with pytest.raises(onnxpress.OnnxpressError, match="no head to transcribe"):
        open_source(SourceOptions(str(folder)))
    with pytest.raises(onnxpress.OnnxpressError, match="no weights for lm_head"):
        open_source(SourceOptions(str(folder), task="automatic-speech-recognition"))
