"""Texts by windows, and recordings by chunks."""

import collections
import itertools
import tracemalloc

import numpy as np
import pytest
import soundfile
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from released_bundles import KEPT
from tiny_models import WORDS, command, save_bert
from tiny_senses import save_wav2vec2

import onnxpress
from onnxpress.call import Call
from onnxpress.export.opening import open_source
from onnxpress.export.source import SourceOptions
from onnxpress.results import Prediction
from onnxpress.runtime.media import audio
from onnxpress.runtime.processors.chunks import split_at_pauses, transcribe_in_chunks
from onnxpress.runtime.sample import Sample

GOOD, BAD = WORDS.index("good"), WORDS.index("bad")
RATE = 8000


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    folder = save_bert(tmp_path_factory.mktemp("m"), "BertForTokenClassification", id2label={0: "O", 1: "B-X"})
    return open_source(SourceOptions(str(folder))).processor


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return open_source(
        SourceOptions(str(save_bert(tmp_path_factory.mktemp("m"), "BertForQuestionAnswering")))
    ).processor


def tags_bad_after_good(feed):
    """A stand-in for a model, which needs the token before to get one right."""
    ids = feed["input_ids"]
    assert ids.shape[1] <= 48
    found = (ids == BAD) & (np.roll(ids, 1, 1) == GOOD)
    return {"logits": np.stack([~found, found], -1).astype(np.float32)}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(["good bad", "bad", "the", "xyz"]), min_size=20, max_size=200), st.integers(1, 3))
def test_every_entity_is_found_once_wherever_the_windows_fall(tagger, words, batch_size):
    text = " ".join(words)
    expected = [place + 5 for place in range(len(text)) if text.startswith("good bad", place)]
    _, prediction = tagger(tags_bad_after_good, ["the", text], Call(batch_size=batch_size))
    assert [(span.start, span.text) for span in prediction.spans] == [(start, "bad") for start in expected]
    assert not prediction.truncated


@pytest.mark.parametrize("question", ["film ?", "film " * 100])
@pytest.mark.parametrize("before", [0, 31, 32, 33, 34, 42, 43, 500])
def test_an_answer_is_found_anywhere_in_its_context(reader, question, before):
    def points_at_good_bad(feed):
        assert feed["input_ids"].shape[1] <= 48
        assert (feed["token_type_ids"][np.isin(feed["input_ids"], [GOOD, WORDS.index("the")])] == 1).all()
        return {"start_logits": 20.0 * (feed["input_ids"] == GOOD), "end_logits": 20.0 * (feed["input_ids"] == BAD)}

    (found,) = reader(points_at_good_bad, "the " * before + "good film bad" + " the" * 60, Call(query=question))
    assert (found.spans[0].text, found.spans[0].start) == ("good film bad", 4 * before)
    assert found.truncated == (len(question) > 100)


def test_windows_are_merged_as_the_pipeline_merges_them(tmp_path):
    folder = save_bert(tmp_path, "BertForTokenClassification", id2label={0: "O", 1: "B-X", 2: "I-X", 3: "I-Y"})
    text = " ".join(np.random.default_rng(0).choice(["the", "good", "bad", "film", "xyz", "q7"], 300))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, model_max_length=48)
    pipeline = transformers.pipeline("token-classification", str(folder), tokenizer=tokenizer)
    expected = [
        (r["start"], r["end"], r["entity_group"]) for r in pipeline(text, aggregation_strategy="first", stride=12)
    ]
    source = open_source(SourceOptions(str(folder)))
    assert len(expected) > 50
    assert [(s.start, s.end, s.label) for s in source.processor(source.run, text, Call())[0].spans] == expected


def test_a_text_past_the_limit_is_refused(tagger):
    with pytest.raises(onnxpress.OnnxpressError, match="at most 1,000,000"):
        tagger(tags_bad_after_good, "the " * 250_001, Call())


def test_entities_under_a_tokenizer_that_takes_a_text_for_one_word(tmp_path, built):
    pieces = ["<pad>", "<unk>", "<s>", "</s>", *"▁abcdefghijklmnopqrstuvwxyz"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    folder = save_bert(tmp_path / "m", "BertForTokenClassification", id2label={0: "O", 1: "B-PER", 2: "I-PER"})
    transformers.LlamaTokenizer(vocab=vocabulary, merges=[], pad_token="<pad>").save_pretrained(folder)
    text = "ada was in oslo and paris"
    rows = transformers.pipeline("token-classification", str(folder), aggregation_strategy="first")(text)
    assert len(rows) > 1
    assert [span.text for span in built(folder)(text)[0].spans] == [text[r["start"] : r["end"]].strip() for r in rows]


def speech(seconds):
    """Noise, with half a second of silence at the end of every seven."""
    times = np.arange(seconds * RATE) / RATE
    return (np.random.default_rng(0).normal(0, 0.1, len(times)) * (times % 7 < 6.5)).astype(np.float32)


def test_chunks_cover_the_recording_and_end_in_pauses():
    waveform = speech(100)
    blocks = (audio.Recording(block, RATE) for block in np.array_split(waveform, 37))
    starts, chunks = zip(*split_at_pauses(blocks, 30), strict=True)
    np.testing.assert_array_equal(np.concatenate([chunk.waveform for chunk in chunks]), waveform)
    assert max(chunk.seconds for chunk in chunks) <= 30
    assert starts == pytest.approx([0, *itertools.accumulate(chunk.seconds for chunk in chunks[:-1])])
    assert all(start % 7 > 6.5 for start in starts[1:])


def test_a_file_is_chunked_in_flat_memory_up_to_the_limit(tmp_path, monkeypatch):
    def peak(minutes):
        soundfile.write(tmp_path / "long.wav", speech(60 * minutes), RATE)
        tracemalloc.start()
        seconds = sum(chunk.seconds for _, chunk in split_at_pauses(audio.audio_blocks(tmp_path / "long.wav"), 30))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert seconds == pytest.approx(60 * minutes)
        return most

    peak(1)  # the first call imports the decoder, which would count as memory
    assert peak(20) < 1.3 * peak(3)
    with pytest.raises(onnxpress.OnnxpressError, match="longer than 2 minutes"):
        next(audio.audio_blocks(tmp_path / "long.wav", 2))


def test_a_long_recording_is_heard_whole_with_timestamps(tmp_path, built, capsys):
    model, waveform = built(save_wav2vec2(tmp_path / "m")), speech(70)
    soundfile.write(tmp_path / "long.wav", waveform, RATE, "FLOAT")
    (whole,) = model(tmp_path / "long.wav")
    first, second = whole.segments
    assert (first.start, first.end, second.end, whole.truncated) == (0, second.start, pytest.approx(70), False)
    assert second.text == model({"array": waveform[round(second.start * RATE) :], "sampling_rate": RATE})[0].text
    assert whole.text == f"{first.text} {second.text}"
    lines = command(capsys, "run", tmp_path / "bundle", tmp_path / "long.wav", "--timestamps").out.splitlines()
    assert lines[1].endswith(f" - 1:10.0] {second.text}")


def test_a_bundle_of_format_1_still_hears_only_the_start():
    transcribe = onnxpress.load(KEPT / "format-1/transcriber")
    whole, start = transcribe(
        [{"array": speech(9)[: n * RATE], "sampling_rate": RATE} for n in (9, 2)], max_new_tokens=5
    )
    assert (whole.text, whole.truncated) == (start.text, True)


@pytest.mark.parametrize("texts", [["ab", "cd", "ef"], [" ab", " cd", "ef"], ["", "ab", "", "cd"], ["ab", "", ""]])
def test_a_streamed_transcript_is_the_one_that_is_returned(texts):
    remaining, streamed = itertools.cycle(texts), collections.defaultdict(str)

    def transcribe(samples, call):
        text = next(remaining)
        for piece in ("", *text, ""):
            call.on_text(0, piece)
        return [Prediction(text=text)]

    def on_text(number, piece):
        streamed[number] += piece

    silence = Sample(audio=audio.Recording(np.zeros(RATE * (30 * len(texts) - 10), np.float32), RATE))
    found = transcribe_in_chunks([silence, silence], 30, transcribe, Call(on_text=on_text))
    assert [prediction.text for prediction in found] == list(streamed.values())
    assert found[0].text.split() == " ".join(texts).split()
