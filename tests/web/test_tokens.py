"""The page's tokens, against those of the `tokenizers` library, for each way that a tokenizer joins and cuts texts."""

import dataclasses
import json
import random
import string
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from onnxpress import web
from onnxpress.runtime.processors.tokenization import TextSettings, TextTokenizer
from onnxpress.runtime.processors.truncation import window_overlap
from onnxpress.runtime.tasks.token_classification import _words
from onnxpress.web.harness import open_harness

pytestmark = pytest.mark.usefixtures("browser_at_hand")

WORDS = [
    "The",
    "ferry",
    "left",
    "Malmö",
    "cafe\u0301",
    "北京",
    "😀",
    "7:45,",
    "wasn't",
    " ",
    "$&",
    "{document}",
    "a\nb",
]
SPECIAL = ["<pad>", "<s>", "</s>", "<unk>"]
START, END = ("<s>", 1), ("</s>", 2)
TEMPLATE = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [START, END])
PROCESSORS = {
    "none": None,
    "template": TEMPLATE,
    "second first": processors.TemplateProcessing("$A </s> <s>", "$B:1 </s> $A </s> <s>:2", [START, END]),
    "bert": processors.BertProcessing(END, START),
    "roberta": processors.RobertaProcessing(END, START),
    "bytes": processors.ByteLevel(trim_offsets=False),
    "trimmed bytes": processors.ByteLevel(trim_offsets=True),
    "sequence": processors.Sequence([TEMPLATE, processors.ByteLevel(trim_offsets=False)]),
}
PROMPT = "Query: {query}\nDocument:{document}\nSo?"
SCRIPT = """async ([folder, settings, batches]) => {
    const { AutoTokenizer, Tensor } = await import((await import("/runtime.js")).default.transformers);
    const { TextTokenizer, tokenizeLikePython } = await import(`/models/${folder}/tokens.js`);
    await import("/tokens.js");  // says where models are
    const tokenizer = await AutoTokenizer.from_pretrained(folder), ours = new TextTokenizer(tokenizer, settings ?? {});
    if (!settings) tokenizeLikePython(tokenizer);
    const feeds = JSON.parse(batches).map((batch) => {
        const [texts, pairs] = [0, 1].map((at) => batch.map((row) => row[at]));
        const options = { text_pair: pairs[0] === null ? null : pairs, padding: true, truncation: true };
        const rows = batch.map((row) => ours.tokenize(...row));
        const feed = settings ? ours.feed(rows, Tensor) : tokenizer(texts, options);
        const lists = Object.entries(feed).map(([name, tensor]) => [name, tensor.tolist().map((r) => r.map(Number))]);
        return { ...Object.fromEntries(lists), cut: rows.map((row) => row.cut.includes(true)) };
    });
    return JSON.stringify(feeds);
}"""


@pytest.fixture(scope="module")
def harness():
    """With one tab for all the tests."""
    with open_harness() as opened:
        yield opened, opened.open("tokens.js").page


def trained(processor, spaces="bytes"):
    """It knows half of the words, so the others fall apart into letters and bytes."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.NFC()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if spaces == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        alphabet = [*"".join(WORDS), *PROMPT, "é"]
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([" ".join(WORDS[:4] * 2), PROMPT], trainer)
    tokenizer.post_processor = processor
    return tokenizer.to_str()


def random_batches(count, most_words):
    chance = random.Random(0)

    def text():
        return " ".join(chance.choices(WORDS, k=chance.randint(1, most_words)))

    pairs = [[(text(), text()), (text(), text())] for _ in range(count)]
    singles = [[(text(), None), (text(), None)] for _ in range(count // 4)]
    return [*pairs, *singles, [("left " * 40, "left " * 40), ("half \ud83d", "")]]


def assert_same_feeds(harness, folder, tokenizer_json, settings, batches, plain=False):
    """With `plain`, the texts go through Transformers.js's own tokenizer object, as its pipelines call it."""
    opened, page = harness
    given = [shared(opened, folder, tokenizer_json, settings), None if plain else dataclasses.asdict(settings)]
    feeds = json.loads(page.evaluate(SCRIPT, [*given, json.dumps(batches)]))
    encoder = TextTokenizer(tokenizer_json, settings)
    for batch, feed in zip(batches, feeds, strict=True):
        rows = [encoder.tokenize(*row) for row in batch]
        expected = {name: array.tolist() for name, array in encoder.pad(rows).items()}
        if plain:
            del expected["position_ids"]
        assert feed == {**expected, "cut": [bool(row.overflowing) for row in rows]}, batch
    assert {cut for feed in feeds for cut in feed["cut"]} == {True, False}


def shared(opened, folder, tokenizer_json, settings):
    config = {
        "model_max_length": settings.max_length,
        "pad_token": "<pad>",
        "padding_side": "left" if settings.pad_left else "right",
        "truncation_side": "left" if settings.truncate_left else "right",
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
    }
    (folder / "tokenizer.json").write_text(tokenizer_json, encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    scripts = (Path(web.__file__).parent / "pages/demo").glob("*.js")
    return opened.share({path.name: path for path in (*folder.iterdir(), *scripts)})


@pytest.mark.parametrize(("processor", "limit"), list(zip(PROCESSORS, range(24, 32), strict=True)))
def test_texts_and_pairs_are_cut_and_joined_as_in_python(harness, tmp_path, processor, limit):
    assert_same_feeds(harness, tmp_path, trained(PROCESSORS[processor]), TextSettings(limit), random_batches(40, 12))


def test_a_prefix_lower_case_and_left_padding(harness, tmp_path):
    settings = TextSettings(40, pad_id=3, pad_left=True, lower_case=True, prefix="Query: ")
    assert_same_feeds(harness, tmp_path, trained(TEMPLATE), settings, random_batches(40, 12))


@pytest.mark.parametrize(("processor", "spaces"), [("bytes", "bytes"), ("trimmed bytes", "bytes"), ("template", "▁")])
def test_a_rankers_prompt_is_kept_whole_around_the_same_words(harness, tmp_path, processor, spaces):
    settings = TextSettings(45, pad_left=True, prompt=PROMPT)
    assert_same_feeds(harness, tmp_path, trained(PROCESSORS[processor], spaces), settings, random_batches(80, 16))


@pytest.mark.parametrize("left", [False, True])
def test_one_call_mends_the_tokenizer_of_plain_transformers_js(harness, tmp_path, left):
    settings = TextSettings(30, pad_left=left, truncate_left=left)
    assert_same_feeds(harness, tmp_path, trained(TEMPLATE), settings, random_batches(40, 12), plain=True)


def test_a_long_text_may_lose_its_start(harness, tmp_path):
    settings = TextSettings(29, truncate_left=True, prefix="Query: ")
    assert_same_feeds(harness, tmp_path, trained(TEMPLATE), settings, random_batches(40, 12))


@pytest.mark.parametrize(("form", "left"), [("flat", False), ("structured", False), ("flat", True)])
def test_texts_go_through_a_chat_template_whose_end_is_kept(harness, tmp_path, form, left):
    content = "m.content" if form == "flat" else "m.content[0].text"
    template = "{% for m in messages %}<s>{{ m.role[0] }}\n{{ " + content + " | trim }}</s>{% endfor %}{{ ending }}"
    chat = {"chat_template": template, "chat_variables": {"ending": "So?"}, "message_format": form}
    settings = TextSettings(50, prefix="The ferry", lower_case=left, truncate_left=left, **chat)
    batches = random_batches(20, 12)
    batches += [[(*row, prompt) for row, prompt in zip(batch, ("", "left"), strict=True)] for batch in batches]
    assert_same_feeds(harness, tmp_path, trained(TEMPLATE), settings, batches)


WINDOWS = """async ([folder, settings, cases]) => {
    const { AutoTokenizer } = await import((await import("/runtime.js")).default.transformers);
    const script = (name) => import(`/models/${folder}/${name}.js`);
    const [{ TextTokenizer }, { spell }, spans] = await Promise.all(["tokens", "pieces", "spans"].map(script));
    await import("/tokens.js");  // says where models are
    const tokenizer = await AutoTokenizer.from_pretrained(folder), ours = new TextTokenizer(tokenizer, settings);
    return JSON.stringify(cases.map(([text, question]) => {
        const { rows, step, cut } = ours.windows(text, question);
        const tokens = spell(tokenizer, text), places = spans.placeTokens(text, tokens);
        const starts = spans.wordStarts(text, tokens, places, settings.spaces_start_words);
        const tags = tokens.map(() => ({ label: "B-X", share: 1 }));
        const words = spans.entities(places, tags, starts).map(({ start, end }) => text.slice(start, end));
        return { rows: rows.map(({ ids, types }) => [ids, types]), step, cut, starts, words };
    }));
}"""


def windows_of(harness, folder, tokenizer_json, settings, cases):
    opened, page = harness
    with_overlap = dataclasses.asdict(settings) | {"overlap": window_overlap(settings.max_length)}
    given = [shared(opened, folder, tokenizer_json, settings), with_overlap, cases]
    return json.loads(page.evaluate(WINDOWS, given))


@pytest.mark.parametrize("processor", ["template", "second first", "bert", "roberta"])
def test_windows_are_pythons(harness, tmp_path, processor):
    tokenizer, settings = trained(PROCESSORS[processor]), TextSettings(31)
    # Python cuts a question by its offsets, and so loses a last accent that is written apart. The page has no offsets.
    rows = [(text, q and q.replace("e\u0301", "é")) for batch in random_batches(20, 16)[:-1] for text, q in batch]
    found, encoder = windows_of(harness, tmp_path, tokenizer, settings, rows), TextTokenizer(tokenizer, settings).plain
    for row, ours in zip(rows, found, strict=True):
        theirs = encoder.windows(*row)
        assert ours["rows"] == [[window.ids, window.type_ids] for window in theirs.rows], row
        assert (ours["step"], ours["cut"]) == (theirs.step, theirs.is_cut), row
    assert {ours["cut"] for ours in found} == {True, False} and max(len(ours["rows"]) for ours in found) > 3


@pytest.mark.parametrize("kind", ["bytes", "▁", "pieces"])
def test_words_are_pythons(harness, tmp_path, kind):
    tokenizer = Tokenizer.from_str(trained(None, kind))
    if kind == "pieces":  # it knows no letter beyond ASCII
        known = [*SPECIAL, *string.printable, *(f"##{letter}" for letter in string.ascii_lowercase)]
        tokenizer = Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(known)}, unk_token="<unk>"))
        tokenizer.normalizer, tokenizer.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    settings = TextSettings(400, spaces_start_words=kind != "pieces")
    texts = [text for batch in random_batches(10, 16)[:-1] for text, _ in batch]
    found = windows_of(harness, tmp_path, tokenizer.to_str(), settings, [(text, None) for text in texts])
    for text, ours in zip(texts, found, strict=True):
        tokens = tokenizer.encode(text)
        words = _words(tokens, text, settings.spaces_start_words)
        assert ours["starts"] == [word[0] for word in words], text
        # A space that the tokenizer puts in front has the offsets of the first letter, and spells nothing.
        lettered = [word for word in words if [tokens.tokens[at] for at in word] != ["▁"]]
        spelled = (text[tokens.offsets[word[0]][0] : tokens.offsets[word[-1]][1]].strip() for word in lettered)
        # Python's offsets leave out an accent that is written apart from its letter.
        assert [word.rstrip("\u0301") for word in ours["words"]] == [
            w.rstrip("\u0301") for w in spelled if w.strip("\u0301")
        ], text
