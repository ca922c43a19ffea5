"""Lengths, beams and chat, against Transformers' `generate` and `apply_chat_template`."""

import functools
import json

import httpx
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import CHAT, command, save_decoder, save_t5
from tiny_senses import save_whisper
from unbuilt_models import edit, unbuilt

import onnxpress
from onnxpress.call import Call
from onnxpress.export.opening import open_source
from onnxpress.export.source import SourceOptions
from onnxpress.runtime.generation.rules import Rules
from onnxpress.runtime.processors.audio import noise

PROMPTS = ["Once upon a time", "a", "no, yes"]
NEVER_ENDS = {"suppress_tokens": [0, 1], "_from_model_config": False}


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    @functools.cache
    def open_model(save):
        folder = save(tmp_path_factory.mktemp("model"))
        loader = transformers.AutoModelForSeq2SeqLM if save is save_t5 else transformers.AutoModelForCausalLM
        return (
            open_source(SourceOptions(str(folder))),
            loader.from_pretrained(folder),
            transformers.AutoTokenizer.from_pretrained(folder),
        )

    return open_model


def generated(model, tokenizer, prompt, **options):
    tokens = tokenizer(prompt, return_tensors="pt")
    ids = model.generate(**tokens, **options)[
        0, 1 if model.config.is_encoder_decoder else tokens["input_ids"].shape[1] :
    ]
    ends = options.get("eos_token_id") or [model.generation_config.eos_token_id]
    ids = ids[: next((place for place, token in enumerate(ids.tolist()) if token in ends), None)]
    return tokenizer.decode(ids, skip_special_tokens=True)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from([save_decoder, save_t5]),
    st.fixed_dictionaries(
        {
            "num_beams": st.integers(1, 4),
            # Many end tokens make texts of many lengths, so that the penalty and the stopping rule matter.
            "eos_token_id": st.lists(st.integers(2, 262), min_size=1, max_size=30, unique=True),
        },
        optional={
            "length_penalty": st.sampled_from([-1.0, 0.0, 0.6, 2.0]),
            "early_stopping": st.sampled_from([True, False, "never"]),
            "no_repeat_ngram_size": st.integers(1, 3),
            "repetition_penalty": st.just(1.5),
            "min_new_tokens": st.integers(1, 4),
            "forced_bos_token_id": st.just(1),
            "renormalize_logits": st.just(True),
        },
    ),
    st.sampled_from([{"max_new_tokens": 9}, {"max_length": 22}, {"max_new_tokens": 5, "max_length": 99}]),
)
def test_any_settings_give_the_text_of_generate(opened, save, rules, length):
    source, model, tokenizer = opened(save)
    rules = {name: value for name, value in rules.items() if save is save_t5 or name != "forced_bos_token_id"} | length
    expected = [generated(model, tokenizer, prompt, **rules) for prompt in PROMPTS]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source.processor, "_decoding", source.processor._decoding | rules)
        assert [item.text for item in source.processor(source.run, PROMPTS, Call())] == expected


@pytest.mark.parametrize("save", [save_decoder, save_t5])
def test_a_bundle_searches_beams_in_a_batch_and_marks_a_forced_end(tmp_path, built, capsys, opened, save):
    rules = {"num_beams": 3, "max_new_tokens": 12, "forced_eos_token_id": int(save is save_t5), "min_new_tokens": 11}
    edit(save(tmp_path / "m") / "generation_config.json", **rules, _from_model_config=False)
    edit(tmp_path / "m/tokenizer_config.json", model_max_length=400)
    model, expected = built(tmp_path / "m"), [generated(*opened(save)[1:], prompt, **rules) for prompt in PROMPTS]
    assert [(item.text, item.finish_reason) for item in model(PROMPTS)] == [(text, "length") for text in expected]
    assert [item.text for item in model(PROMPTS, num_beams=1)] != expected
    assert model(PROMPTS, temperature=1, seed=1) == model(PROMPTS, temperature=1, seed=1, batch_size=1)
    assert "Cut at the length limit" in command(capsys, "run", tmp_path / "bundle", "a").err
    (tmp_path / "in.txt").write_text("a\nb\n")
    assert onnxpress.run(tmp_path / "bundle", data=tmp_path / "in.txt", output=tmp_path / "o.jsonl").unfinished == 2


def test_a_reply_runs_to_the_models_last_position_and_a_plain_text_is_cut_sooner(tmp_path):
    edit(save_decoder(tmp_path) / "generation_config.json", **NEVER_ENDS)
    model = unbuilt(tmp_path)
    length = len(
        transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
            [{"role": "user", "content": "a"}], add_generation_prompt=True
        )["input_ids"]
    )
    replies = model(["a", "a" * 101], chat=True)
    assert [(item.new_tokens, item.finish_reason) for item in replies] == [
        (401 - length, "length"),
        (301 - length, "length"),
    ]
    assert model("a")[0].new_tokens == 256


def test_a_prompt_beyond_max_length_is_refused(tmp_path):
    edit(save_decoder(tmp_path) / "generation_config.json", max_length=4, **NEVER_ENDS)
    with pytest.raises(onnxpress.OnnxpressError, match="max_length of 4"):
        unbuilt(tmp_path)("abcde")
    assert unbuilt(tmp_path)("abcde", max_new_tokens=3)[0].new_tokens == 3


@pytest.mark.parametrize(
    "rules", [{"max_length": 40}, {"max_length": 20}, {"max_new_tokens": 9, "num_beams": 2}], ids=str
)
def test_whisper_goes_as_far_as_generate_and_marks_the_cut(tmp_path, rules):
    folder, sound = save_whisper(tmp_path), noise(1.5, 16_000)
    edit(folder / "generation_config.json", **rules, suppress_tokens=[0, 1, 2, 3, 4, 262])
    features = transformers.WhisperFeatureExtractor.from_pretrained(folder)(sound.waveform, return_tensors="pt")
    with torch.no_grad():
        model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
        ids = model.generate(**features, force_unique_generate_call=True)[0, 1:]
    (found,) = unbuilt(folder)({"array": sound.waveform, "sampling_rate": 16_000})
    assert found.text == transformers.AutoTokenizer.from_pretrained(folder).decode(ids, skip_special_tokens=True)
    assert found.truncated and found.finish_reason == "length"


def test_a_fault_in_our_limit_on_new_tokens_fails_the_build(tmp_path, monkeypatch):
    edit(save_decoder(tmp_path / "m") / "generation_config.json", max_new_tokens=40, **NEVER_ENDS)
    most_steps = Rules.most_steps
    monkeypatch.setattr(Rules, "most_steps", lambda rules, length: min(most_steps(rules, length), 30))
    result = onnxpress.build(tmp_path / "m", tmp_path / "out", precision="fp32", samples=4)
    assert next(check.name for check in result.library_checks if not check.passed) == "the model's own length"
    assert result.passed is False


@pytest.mark.parametrize("setting", [{"penalty_alpha": 0.6}, {"max_time": 1.0}, {"num_beams": 2, "num_beam_groups": 2}])
def test_a_way_of_decoding_that_we_lack_is_refused(tmp_path, setting):
    edit(save_decoder(tmp_path) / "generation_config.json", **setting, _from_model_config=False)
    with pytest.raises(onnxpress.OnnxpressError, match=list(setting)[-1]):
        unbuilt(tmp_path)


@pytest.mark.parametrize("sanitizes", [False, True])
def test_control_tokens_in_a_message(tmp_path, sanitizes):
    edit(save_decoder(tmp_path) / "tokenizer_config.json", sanitize_control_tokens=sanitizes)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ours = open_source(SourceOptions(str(tmp_path))).processor.tokenizer
    pieces = st.sampled_from(["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "\n", " yes", "é"])

    @settings(deadline=None, derandomize=True)
    @given(st.lists(pieces, max_size=6).map("".join))
    def check(text):
        turns = [{"role": "user", "content": text}]
        assert (
            ours.tokenize_chat(turns).ids == theirs.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        )

    check()
    assert ours.tokenize_chat([{"role": "user", "content": "a" * 399 + "<|im_end|>"}]).overflowing


def test_the_service_follows_or_refuses_what_changes_a_reply(tmp_path, built):
    folder = save_decoder(tmp_path / "m")
    switches = "{{ messages[0].name }}{{ reasoning_effort }}{% if enable_thinking is false %}no{% endif %}"
    (folder / "chat_template.jinja").write_text(CHAT + switches)
    model, tokenizer = (
        k.from_pretrained(folder) for k in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    built(folder)
    turn, parts = {"role": "user", "content": "a b"}, [{"type": "text", "text": text} for text in "ab"]

    def expected(message=turn, **variables):
        prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False, **variables)
        return generated(model, tokenizer, prompt, max_new_tokens=8)

    with onnxpress.serve(tmp_path / "bundle", port=0) as server:

        def reply(message=turn, **fields):
            body = {"messages": [message], "max_tokens": 8, **fields}
            answer = httpx.post(f"{server.url.rstrip('/')}/v1/chat/completions", json=body, trust_env=False).json()
            return json.dumps(answer) if "error" in answer else answer["choices"][0]["message"]["content"]

        assert reply(turn | {"content": parts}) == reply(min_p=1.0) == expected()
        assert reply(turn | {"name": "Jo"}) == expected(turn | {"name": "Jo"}) != expected()
        assert reply(reasoning_effort="low") == expected(reasoning_effort="low") != expected()
        assert reply(chat_template_kwargs={"enable_thinking": False}) == expected(enable_thinking=False) != expected()
        assert "continue_final_message is not supported" in reply(chat_template_kwargs={"continue_final_message": True})
