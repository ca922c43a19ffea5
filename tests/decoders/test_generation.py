"""Decoders with a cache, alone and behind an encoder."""

import shutil

import numpy as np
import pytest
import transformers
from tiny_models import command, save_decoder, save_t5
from tiny_senses import save_whisper

import onnxpress
from onnxpress.data.built_in import built_in_samples
from onnxpress.export.opening import open_source
from onnxpress.export.source import SourceOptions
from onnxpress.runtime.generation.decoder import with_empty_cache
from onnxpress.runtime.generation.decoding import Request, generate
from onnxpress.runtime.generation.rules import Rules
from onnxpress.runtime.sample import Kind
from onnxpress.runtime.session import Session

PROMPTS = ["Once upon a time", "a", "The quick brown fox jumps over"]
QUICK = {"samples": 8, "min_agreement": 0.0, "search_seconds": 0}
EVERY_PRECISION = "fp32,int8,int8-weights,int4,int4-fp16,fp16"


def pytorch_texts(folder, loader, prompts, tokens):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), loader.from_pretrained(folder)
    texts = []
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        (ids,) = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        new = ids[1:] if model.config.is_encoder_decoder else ids[inputs["input_ids"].shape[1] :]
        texts.append(tokenizer.decode([id for id in new if id != model.config.eos_token_id], skip_special_tokens=True))
    return texts


def texts(bundle, prompts, **options):
    return [prediction.text for prediction in onnxpress.run(bundle, prompts, **options)]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """The second layer sees only a short window."""
    window = {"layer_types": ["full_attention", "sliding_attention"], "use_sliding_window": True, "sliding_window": 5}
    folder = save_decoder(tmp_path_factory.mktemp("qwen"), **window)
    return folder, onnxpress.build(folder, tmp_path_factory.mktemp("out"), precision=EVERY_PRECISION, **QUICK)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = save_t5(tmp_path_factory.mktemp("t5"))
    return folder, onnxpress.build(folder, tmp_path_factory.mktemp("out"), precision=EVERY_PRECISION, **QUICK)


@pytest.mark.parametrize("model", ["qwen", "t5"])
def test_every_precision_passes_and_is_close(request, model):
    result = request.getfixturevalue(model)[1]
    assert result.passed and not any(report.backed_off for report in result.rewrites)
    least = {"fp32": 90, "fp16": 35, "int8": 15, "int8-weights": 15, "int4": 3, "int4-fp16": 3}
    for file in result.files:
        assert file.fidelity.db > least[file.precision] and file.fidelity.divergence is not None
        assert [speed.workload for speed in file.speeds] == ["first token", "each next token"]
    assert onnxpress.verify(result.bundle).passed


@pytest.mark.parametrize(("model", "loader"), [("qwen", "AutoModelForCausalLM"), ("t5", "AutoModelForSeq2SeqLM")])
def test_fp32_gives_pytorchs_greedy_tokens_alone_and_in_a_batch(request, model, loader):
    folder, result = request.getfixturevalue(model)
    expected = pytorch_texts(folder, getattr(transformers, loader), PROMPTS, 20)
    assert all(expected)
    for batch_size in (1, 3):
        assert texts(result.bundle, PROMPTS, precision="fp32", max_new_tokens=20, batch_size=batch_size) == expected


def test_names_are_those_that_other_loaders_use(qwen, t5):
    decoder = onnxpress.inspect(qwen[1].bundle, precision="fp16")
    caches = [f"{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
    assert [port.name for port in decoder.inputs] == [
        "input_ids",
        "attention_mask",
        *(f"past_key_values.{c}" for c in caches),
    ]
    assert [port.name for port in decoder.outputs] == ["logits", *(f"present.{name}" for name in caches)]
    assert (decoder.inputs[2].dtype, decoder.inputs[2].shape) == ("fp16", ("batch_size", 2, "past_sequence_length", 16))

    files = {path.name for path in (t5[1].bundle / "onnx").glob("*.onnx")}
    assert {"encoder_model.onnx", "decoder_model_merged.onnx", "encoder_model_q4.onnx"} <= files and len(files) == 12
    assert onnxpress.inspect(t5[1].bundle).size == t5[1].files[1].size
    inputs = {port.name for port in onnxpress.inspect(t5[1].bundle).inputs}
    assert {"input_ids", "encoder_hidden_states", "encoder_attention_mask", "use_cache_branch"} <= inputs
    assert {"past_key_values.1.encoder.key", "past_key_values.0.decoder.value"} <= inputs


def test_a_tied_table_is_stored_once_and_quantized(qwen):
    for precision in ("int8", "int4"):
        described = onnxpress.inspect(qwen[1].bundle, precision=precision)
        assert [tensor.dtype for tensor in described.largest if 263 in tensor.shape and tensor.size > 4000] in (
            ["int8"],
            ["uint8"],
        )


def test_only_the_logits_asked_for_are_given(qwen):
    path = qwen[1].bundle / "onnx" / "model.onnx"
    prompt = {"input_ids": np.arange(14).reshape(2, 7), "attention_mask": np.ones((2, 7))}
    run = Session(path)
    feed = with_empty_cache(prompt, run.inputs)
    del feed["num_logits_to_keep"]
    every = run(feed)["logits"]
    assert every.shape == (2, 7, 263)
    for count in (1, 3, 9):
        np.testing.assert_allclose(run(feed | {"num_logits_to_keep": count})["logits"], every[:, -count:], atol=1e-5)


def test_run_streams_what_it_returns(capsys, qwen):
    pieces, bundle = [], qwen[1].bundle
    streamed = texts(bundle, PROMPTS, max_new_tokens=12, on_text=lambda *piece: pieces.append(piece))
    assert streamed == ["".join(text for number, text in pieces if number == index) for index in range(3)]
    assert len(pieces) > len(PROMPTS) and streamed == texts(bundle, PROMPTS, max_new_tokens=12, batch_size=1)
    finished = command(capsys, "run", bundle, *PROMPTS, "--max-new-tokens", 40)
    assert (
        finished.out.startswith("> Once upon a time\n")
        and finished.out.replace("\n", "").replace("\t", "").isprintable()
    )


@pytest.mark.parametrize("template", [None, "{{ raise_exception('no users') }}", "{% if %}"])
def test_a_chat_template_that_fails_is_noted(tmp_path, template):
    path = save_decoder(tmp_path) / "chat_template.jinja"
    path.write_text(template) if template else path.unlink()
    source = open_source(SourceOptions(str(tmp_path), task="text-generation"))
    assert source.processor.text_settings.chat_template is None
    assert ["has no --chat" in note for note in source.notes] == ([True] if template else [])


def test_chat_goes_through_the_template(qwen):
    chat = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert texts(qwen[1].bundle, "Hello", chat=True, max_new_tokens=8) == texts(qwen[1].bundle, chat, max_new_tokens=8)


@pytest.mark.parametrize(
    ("model", "words", "cause"),
    [
        ("qwen", [""], "empty"),
        ("qwen", ["x" * 401], "400 tokens"),
        ("qwen", ["x", "--max-new-tokens", "0"], "--max-new-tokens"),
        ("t5", ["x", "--chat"], "holds no conversation"),
    ],
)
def test_bad_prompts_are_refused(capsys, request, model, words, cause):
    finished = command(capsys, "run", request.getfixturevalue(model)[1].bundle, *words)
    assert finished.status == 2 and cause in finished.err


def test_generation_stops_at_the_models_last_position(qwen):
    pieces = []
    texts(qwen[1].bundle, "x" * 398, max_new_tokens=50, on_text=lambda *piece: pieces.append(piece))
    assert 1 <= len(pieces) <= 4


def test_bench_and_verify_set_a_bundle_beside_pytorch(t5):
    folder, result = t5
    path = result.bundle / "onnx" / "decoder_model_merged.onnx"
    timings = onnxpress.bench([folder, path], batch_sizes=[2], lengths=[8], new_tokens=4, seconds=0).timings
    assert all(0 < timing.first_token_ms < timing.median_ms and timing.tokens_per_second > 0 for timing in timings)
    assert onnxpress.verify(folder, path, samples=4).comparisons[0].fidelity.divergence < 1e-6


@pytest.mark.parametrize(("family", "target"), [("gpt2", "portable"), ("llama", "gpu")])
def test_other_families_and_targets(tmp_path, family, target):
    folder = save_decoder(tmp_path / "in", family, num_hidden_layers=1)
    result = onnxpress.build(folder, tmp_path / "out", precision="fp32", target=target, **QUICK)
    expected = pytorch_texts(folder, transformers.AutoModelForCausalLM, PROMPTS, 10)
    assert result.passed and texts(result.bundle, PROMPTS, max_new_tokens=10) == expected


def test_whisper_gives_pytorchs_transcript(tmp_path):
    from onnxpress.runtime.media.audio import open_audio

    folder = save_whisper(tmp_path / "in")
    result = onnxpress.build(folder, tmp_path / "out", precision="fp32,int8", **QUICK)
    assert result.passed and result.task == "automatic-speech-recognition" and onnxpress.verify(result.bundle).passed
    waveform = open_audio(built_in_samples(Kind.AUDIO).samples[0].audio).resampled(16_000)[:32_000]  # one chunk
    recording = {"array": waveform, "sampling_rate": 16_000}
    extractor, tokenizer = (
        kind.from_pretrained(folder) for kind in (transformers.AutoFeatureExtractor, transformers.AutoTokenizer)
    )
    features = extractor(waveform, sampling_rate=16_000, return_tensors="pt")
    (ids,) = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder).generate(**features, max_new_tokens=12)
    (text,) = texts(result.bundle, recording, precision="fp32", max_new_tokens=12)
    assert text.endswith(tokenizer.decode(ids, skip_special_tokens=True)) and len(ids) == 12


def test_a_model_that_mixes_tokens_outside_attention_is_refused(capsys, tmp_path):
    folder = save_decoder(tmp_path / "in", "lfm2", layer_types=["conv", "full_attention"])
    finished = command(capsys, "build", folder, "-o", tmp_path / "out", "--samples", 8)
    assert finished.status == 2 and "only attention can be cached" in finished.err and not (tmp_path / "out").exists()


def test_a_long_prompt_does_not_cut_its_neighbours_short(qwen):
    alone, beside = (texts(qwen[1].bundle, prompts, max_new_tokens=20) for prompts in ("a", ["a", "b" * 397]))
    assert alone[0] == beside[0]


def test_a_bare_file_is_not_set_beside_a_model_that_generates(qwen, tmp_path):
    bare = shutil.copy(qwen[1].bundle / "onnx/model.onnx", tmp_path)
    for compare in (onnxpress.verify, lambda *models: onnxpress.bench(models)):
        with pytest.raises(onnxpress.OnnxpressError, match="generate"):
            compare(qwen[1].bundle / "onnx/model.onnx", bare)


def test_a_model_whose_angles_change_stops_before_they_do(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 100, **factors}
    folder = save_decoder(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=100)
    source = open_source(SourceOptions(str(folder)))
    assert source.processor.text_settings.max_length == 100 and "100 tokens" in source.notes[0]


@pytest.mark.parametrize(
    ("stated", "opening"),
    [
        ({}, ((2, 3), (4,))),
        ({"language": "de", "task": "translate"}, ((3,), (5,))),
        ({"forced_decoder_ids": [[1, 3], [2, 5]]}, ((3,), (5,))),
        ({"forced_decoder_ids": [[1, None], [2, 4]]}, ((2, 3), (4,))),
        ({"is_multilingual": False}, ()),
    ],
)
def test_a_speech_models_language_and_task_are_kept(stated, opening):
    config = {"lang_to_id": {"<|en|>": 2, "<|de|>": 3}, "task_to_id": {"transcribe": 4, "translate": 5}}
    assert Rules.of(config | stated).opening == opening


def test_rules_force_suppress_and_end():
    def steps():
        for logits in ([9, 0, 1, 0], [9, 8, 7, 0], [0, 9, 8, 0], [9, 0, 0, 0], [0, 0, 0, 9]):
            yield np.array([logits], float)

    config = {"forced_bos_token_id": 3, "suppress_tokens": [1], "begin_suppress_tokens": [0], "eos_token_id": [0]}
    *_, rows = generate(steps(), [Request([], 10, Rules.of(config))])
    assert rows[0].tokens == [3, 2, 2]
