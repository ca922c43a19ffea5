"""The demo page as a visitor meets it, for each task, and with texts that are too long."""

import contextlib
import json
import re

import numpy as np
import pytest
import soundfile
from demo_visits import Host, built, status
from PIL import Image
from tiny_kinds import save_detector, save_image_reader, save_nli
from tiny_models import save_bert, save_decoder, save_t5
from tiny_senses import save_towers, save_wav2vec2, save_whisper

import onnxpress
from onnxpress.runtime.bundle import open_bundle
from onnxpress.runtime.processors.image import dummy_image
from onnxpress.runtime.processors.windows import MAX_CHARACTERS
from onnxpress.runtime.sample import Kind, Sample
from onnxpress.web.page_tokens import check_page_tokens
from onnxpress.web.runtime import FILES
from onnxpress.web.site import serve_site
from onnxpress.web.transformers_js import check_pipeline

pytestmark = pytest.mark.usefixtures("browser_at_hand")

LONG, OTHER = "the good film was bad, " * 40, "bad 12 film? " * 60 + "end"
VARIED = "qz " + " ".join(
    f"{word} {number}{'?' * (number % 3)}" for number, word in enumerate(["good", "Zoë", "北", "film", "xy"] * 12)
)


@contextlib.contextmanager
def visit(harness, page, bundle, takes_text=True):
    """Every page must also pass the check of `verify --browser`, and fetch each of the model's files once."""
    opened, host = open_bundle(bundle), Host(bundle)
    files = {name: bundle / name for name in opened.manifest.hashes}
    checks = check_page_tokens(harness, files, processor := opened.processor(), [])
    takes_text &= processor.task.kind is not Kind.AUDIO
    assert [check.passed for check in checks] == [True] * takes_text, checks
    with serve_site(host) as server:
        page.goto(server.url)
        assert status(page).startswith("Ready")
        yield
    counts = [count for name, count in host.asked.items() if re.search(r"\.(onnx|json|wasm)$", name)]
    assert len(counts) > 5 and set(counts) == {1}, host.asked


def assert_the_stock_pipeline_answers(harness, bundle, sample):
    opened = open_bundle(bundle)
    checks = check_pipeline(
        harness, {name: bundle / name for name in opened.manifest.hashes}, opened.processor(), [sample]
    )
    assert all(check.passed for check in checks), checks


def enter(page, *texts, until):
    """All at once, so that the page answers for no mixture of old and new texts."""
    page.locator("textarea").evaluate_all("(boxes, texts) => boxes.forEach((box, at) => box.value = texts[at])", texts)
    page.get_by_role("button", name="Run").click()
    page.locator("#result").get_by_text(until).first.wait_for()


def figures(page):
    return [float(figure.rstrip("%")) for figure in page.locator(".bars .score").all_inner_texts()]


def pythons_scores(bundle, query, documents):
    return sorted((prediction.score for prediction in onnxpress.run(bundle, documents, query=query)), reverse=True)


def test_a_long_query_leaves_room_for_documents_and_long_ones_are_shortened_and_marked(harness, page, ranker):
    documents = ["good", "the bad film", OTHER]
    with visit(harness, page, ranker):
        enter(page, LONG, "\n".join(documents), until="The end of the query was not read")
        assert figures(page) == pytest.approx(pythons_scores(ranker, LONG, documents), abs=0.006)
        assert len(set(figures(page))) == 3
        (cut,) = page.locator(".bars li:has(.cut) .label > span").all_inner_texts()
        assert cut.endswith("…") and OTHER.startswith(cut[:-1]) and len(cut) < 200
        enter(page, "good", "film " * 44, until="film film")  # exactly the model's 48 tokens
        assert page.locator(".cut, .warning").count() == 0


def test_a_trimmed_vocabulary_answers_as_python_and_marks_other_alphabets(harness, page, tmp_path):
    folder = save_bert(tmp_path / "model", "BertForSequenceClassification")
    bundle = built(folder, data=["the good film", "bad"], trim_vocabulary=True)
    with visit(harness, page, bundle):
        enter(page, "good жизнь", until="trimmed vocabulary")
        enter(page, "Zoë was good", until="LABEL")
        page.locator("#result .warning").wait_for(state="detached")
        (ours,) = onnxpress.run(bundle, "Zoë was good")
        assert figures(page) == pytest.approx([100 * item.score for item in ours.labels], abs=0.06)


def test_a_language_model_ranks_long_texts_inside_its_prompt(harness, page, tmp_path):
    source = save_decoder(tmp_path / "model", num_hidden_layers=1, max_position_embeddings=96)
    bundle = built(source, prompt="Q: {query}\nD: {document}\nRelevant?", score_tokens="yes,no")
    documents = ["no", OTHER, "北京 " * 50]
    with visit(harness, page, bundle):
        enter(page, LONG, "\n".join(documents), until="Only the first 96 tokens")
        assert figures(page) == pytest.approx(pythons_scores(bundle, LONG, documents), abs=0.0006)
        assert page.locator(".bars .cut").count() == 2


def test_a_question_is_answered_from_the_whole_of_a_long_context(harness, page, tmp_path):
    bundle = built(save_bert(tmp_path / "model", "BertForQuestionAnswering"))
    with visit(harness, page, bundle):
        for question, until in (("good film?", "qz"), (LONG, "The end of the question was not read")):
            (expected,) = onnxpress.run(bundle, [VARIED], query=question)
            enter(page, question, VARIED, until=until)
            assert page.inner_text(".answer") == expected.spans[0].text
            assert page.inner_text(".passage").startswith(VARIED[: min(expected.spans[0].start, 100)])
            assert page.locator(".cut, .warning").count() == 0


def test_entities_are_found_in_the_whole_of_a_long_text(harness, page, tmp_path):
    tags = dict(enumerate(["O", "B-P", "I-P", "B-L", "I-L"]))
    bundle = built(save_bert(tmp_path / "model", "BertForTokenClassification", id2label=tags))
    (expected,) = onnxpress.run(bundle, [VARIED])
    assert expected.spans[-1].end > len(VARIED) - 60
    with visit(harness, page, bundle):
        enter(page, VARIED, until="qz")
        marks = page.locator("mark").evaluate_all("(marks) => marks.map((mark) => [mark.textContent, mark.title])")
        assert [text for text, _ in marks] == [span.text + span.label for span in expected.spans]
        scores = [float(score.rstrip("%")) for _, score in marks]
        assert scores == pytest.approx([100 * span.score for span in expected.spans], abs=0.06)
        # Not through the form, which takes long to lay out so much text.
        limit = json.loads((bundle / "demo/model.json").read_bytes())["decisions"]["most_characters"]
        refuse = f"""async (n) => (await import("/demo/windows.js")).refuseTooLong(["😀".repeat(n), "?"], {limit})"""
        page.evaluate(refuse, MAX_CHARACTERS - 1)
        with pytest.raises(Exception, match=f"reads at most {MAX_CHARACTERS:,}"):
            page.evaluate(refuse, MAX_CHARACTERS)


def test_a_regression_gives_its_values_and_says_which_end_it_cut(harness, page, tmp_path):
    source = save_bert(tmp_path / "model", "BertForSequenceClassification", num_labels=7, problem_type="regression")
    settings = source / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"truncation_side": "left"}))
    (expected,) = onnxpress.run(bundle := built(source), [VARIED])
    with visit(harness, page, bundle):
        enter(page, VARIED, until="Only the last 48 tokens of a long input were read. Its start was not read.")
        assert figures(page) == pytest.approx([label.score for label in expected.labels], abs=0.001)


def test_an_embedder_takes_named_prompts_and_leaves_them_out_of_its_pooling(harness, page, tmp_path):
    source = save_bert(tmp_path / "model")
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    (source / "1_Pooling").mkdir()
    for name, content in {
        "modules.json": [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for at, (kind, path) in enumerate(modules)
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 64, "pooling_mode": "mean", "include_prompt": False},
        "config_sentence_transformers.json": {"prompts": {"query": "the good film? ", "document": "bad, "}},
    }.items():
        (source / name).write_text(json.dumps(content))
    bundle, texts = built(source), ["qz", "12 film"]
    (query,) = onnxpress.run(bundle, ["good"], prompt_name="query")
    vectors = np.array([found.vector for found in (query, *onnxpress.run(bundle, texts, prompt_name="document"))])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    with visit(harness, page, bundle):
        page.get_by_label("Prompt for this text").select_option("query")
        page.get_by_label("Prompt for these texts").select_option("document")
        enter(page, "good", "\n".join(texts), until="qz")
        assert figures(page) == pytest.approx(sorted(vectors[1:] @ vectors[0], reverse=True), abs=0.001)


def save_bursts(path, seconds, pauses):
    """Noise, with 0.3 seconds of silence around each of the times in `pauses`."""
    times = np.arange(round(seconds * 16_000)) / 16_000
    waveform = np.random.default_rng(0).normal(0, 0.1, len(times)) * np.cos(9 * times)
    soundfile.write(path, waveform * (np.abs(times[:, None] - pauses).min(1) > 0.15), 16_000, "FLOAT")
    return path


def transcript(page, last_time):
    page.locator("#result time", has_text=last_time).or_(page.locator("#result .error")).wait_for()
    assert page.locator("#result .error").all_inner_texts() == []
    return page.locator(".segments time").all_inner_texts(), page.locator(".segments span").all_text_contents()


def test_whisper_hears_a_long_recording_in_chunks_and_in_the_chosen_language(harness, page, tmp_path):
    def letters(texts):  # a random model's bytes are seldom whole characters
        return [re.sub("[^!-~]", "", text) for text in texts]

    bundle, sound = built(save_whisper(tmp_path / "model")), save_bursts(tmp_path / "sound.wav", 4.5, [1.51, 3.21])
    with visit(harness, page, bundle):
        assert page.locator("#fields option").all_inner_texts() == ["The model's default", "English", "German"]
        for name, language in (("The model's default", None), ("English", "en"), ("German", "de")):
            (expected,) = onnxpress.run(bundle, [sound], language=language)
            page.locator("#result").evaluate("(result) => result.replaceChildren()")
            page.get_by_label("Language").select_option(name) if language else page.set_input_files("input", sound)
            times, texts = transcript(page, "0:04.5")
            assert times == ["0:00.0 \u2013 0:01.5", "0:01.5 \u2013 0:03.2", "0:03.2 \u2013 0:04.5"]
            assert letters(texts) == letters(segment.text for segment in expected.segments)
            page.wait_for_function("/s$/.test(timing.textContent)")


def test_a_ctc_model_hears_past_its_first_minute(harness, page, tmp_path):
    bundle, sound = built(save_wav2vec2(tmp_path / "model")), save_bursts(tmp_path / "sound.wav", 61, [31.01])
    (expected,) = onnxpress.run(bundle, [sound])
    with visit(harness, page, bundle):
        page.set_input_files("input", sound)
        times, texts = transcript(page, "1:01.0")
    assert times == ["0:00.0 \u2013 0:31.0", "0:31.0 \u2013 1:01.0"]
    assert texts == [segment.text for segment in expected.segments]


def test_a_prompt_may_fill_the_model_but_not_overflow_it(harness, page, tmp_path):
    source = save_decoder(tmp_path / "model", num_hidden_layers=1, max_position_embeddings=64)
    with visit(harness, page, built(source)):
        enter(page, LONG, until="longer than the model's 64 tokens")
        enter(page, "x" * 42, until="a second.")  # the chat template adds 19 tokens, and the last is not fed back
        assert page.inner_text("#result .quiet").startswith("4 tokens")


def test_an_encoder_decoder_says_that_it_cut(harness, page, tmp_path):
    settings = save_t5(tmp_path / "model") / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"model_max_length": 24}))
    with visit(harness, page, built(settings.parent)):
        enter(page, LONG, until="Only the first 24 tokens")


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_labels_for_an_image_get_pythons_prompt_and_padding(harness, page, tmp_path, family):
    bundle = built(save_towers(tmp_path / "model", family), task="zero-shot-image-classification")
    labels = ["good", "bad film", OTHER]
    image = tmp_path / "image.png"
    Image.linear_gradient("L").resize((32, 32)).convert("RGB").save(image)
    (expected,) = onnxpress.run(bundle, [image], labels=labels)
    with visit(harness, page, bundle):
        page.set_input_files("input[type=file]", image)
        enter(page, "\n".join(labels), until="bad film")
        assert figures(page) == pytest.approx([100 * label.score for label in expected.labels], abs=0.1)
        assert page.locator(".bars .cut").count() == 1


def test_a_zero_shot_classifier_cuts_the_text_and_not_the_label(harness, page, tmp_path):
    bundle, labels = built(save_nli(tmp_path / "model")), ["good", "a bad film with a very long name"]
    (expected,) = onnxpress.run(bundle, LONG, labels=labels)
    with visit(harness, page, bundle):
        enter(page, LONG, "\n".join(labels), until="Only the first 80 tokens")
        assert figures(page) == pytest.approx([100 * label.score for label in expected.labels], abs=0.1)
    assert_the_stock_pipeline_answers(harness, bundle, Sample("good"))


def test_a_detector_draws_pythons_boxes(harness, page, tmp_path):
    bundle = built(save_detector(tmp_path / "model", "conditional_detr"))
    dummy_image((96, 64)).save(image := tmp_path / "photo.png")  # of the model's size, since browsers resize otherwise
    (expected,) = onnxpress.run(bundle, image)
    with visit(harness, page, bundle, takes_text=False):
        page.set_input_files("input[type=file]", image)
        page.locator(".boxes div").first.wait_for()
        assert figures(page) == pytest.approx([100 * box.score for box in expected.boxes], abs=0.1)
        lefts = page.locator(".boxes div").evaluate_all("(boxes) => boxes.map((box) => parseFloat(box.style.left))")
        assert lefts == pytest.approx([100 * box.xmin / 96 for box in expected.boxes], abs=0.1)


def test_an_image_is_read_as_in_python(harness, page, tmp_path):
    bundle = built(save_image_reader(tmp_path / "model"))
    dummy_image((32, 32)).save(image := tmp_path / "line.png")
    (expected,) = onnxpress.run(bundle, image)
    with visit(harness, page, bundle, takes_text=False):
        page.set_input_files("input[type=file]", image)
        page.get_by_text("a second.").wait_for()
        assert re.findall(r"[!-~]", page.inner_text(".passage")) == re.findall(r"[!-~]", expected.text) != []
    assert_the_stock_pipeline_answers(harness, bundle, Sample(image=image))


def test_the_cards_snippet_gives_pythons_score_for_a_long_pair(page, ranker):
    (snippet,) = re.findall(r"```js\n(.*?)```", (ranker / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    library = f"/demo/runtime/{FILES['transformers'].name}"
    paths = {role: f"/demo/runtime/{FILES[role].name}" for role in ("mjs", "wasm")}
    for old, new in {
        "@huggingface/transformers": library,
        "./tokens.js": "/demo/tokens.js",
        "OWNER/REPOSITORY": "/.",
        "Where is Paris?": LONG,
        "console.log(": "export default (",
    }.items():
        assert old in snippet
        snippet = snippet.replace(old, new)
    script = """async ([library, wasmPaths]) => {
        const { env } = await import(library);
        Object.assign(env, { allowLocalModels: true, allowRemoteModels: false, useBrowserCache: false });
        env.backends.onnx.wasm.wasmPaths = wasmPaths;
        return (await import("/snippet.js")).default.logits.item();
    }"""
    host = Host(ranker)
    host.instead["snippet.js"] = snippet.encode()
    with serve_site(host) as server:
        page.goto(f"{server.url}config.json")
        logit = page.evaluate(script, [library, paths])
    (score,) = pythons_scores(ranker, LONG, ["Paris is in France."])  # the sigmoid of its logit
    assert logit == pytest.approx(np.log(score / (1 - score)), abs=1e-4)


def test_a_recording_that_cannot_be_decoded_is_named(harness, page, tmp_path):
    (tmp_path / "memo.wav").write_bytes(b"RIFF" + bytes(99))
    with visit(harness, page, built(save_wav2vec2(tmp_path / "m")), takes_text=False):
        page.set_input_files("input[type=file]", tmp_path / "memo.wav")
        page.get_by_text("memo.wav is not a recording").wait_for()
