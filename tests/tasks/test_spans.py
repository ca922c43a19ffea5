"""Answers and entities, from logits that are set by hand."""

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from onnxpress.call import Call
from onnxpress.runtime.processors.model_files import ModelFiles
from onnxpress.runtime.processors.tokenization import TextSettings
from onnxpress.runtime.tasks import find_task


def processor_of(task, pieces, config="{}", max_length=64):
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in ["<s>", "<unk>", "▁", *pieces]], 1))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A $B:1", [("<s>", 0)])
    files = {"tokenizer.json": core.to_str(), "config.json": config}
    task = find_task(task)
    return task.processor(task, ModelFiles(files.get, TextSettings(max_length, spaces_start_words=True)))


@pytest.mark.parametrize(
    ("pieces", "places"),
    [
        (["我", "住在", "上海", "他", "去了", "杭州", "。"], ["上海", "杭州"]),
        (["上海", "很", "大"], ["上海"]),
        (["彼は", "アメリカ", "に", "いる"], ["アメリカ"]),
        (["ฉัน", "อยู่", "กรุงเทพ", "มาก"], ["กรุงเทพ"]),
        (["在", "Oslo", "住"], ["Oslo"]),
    ],
)
def test_entities_in_scripts_without_spaces(pieces, places):
    processor = processor_of("token-classification", pieces, '{"id2label": {"0": "O", "1": "B-LOC"}}')
    tagged = [processor.tokenizer.token_to_id(place) for place in places]
    (found,) = processor(
        lambda feed: {"logits": np.eye(2)[np.isin(feed["input_ids"], tagged) * 1]}, "".join(pieces), Call()
    )
    assert [span.text for span in found.spans] == places


@pytest.mark.parametrize("pieces", [["▁Os", "lo"], ["▁서", "울"], ["▁ก", "ุง"]])
def test_a_word_still_takes_its_first_pieces_tag(pieces):
    processor = processor_of("token-classification", pieces, '{"id2label": {"0": "O", "1": "B-LOC"}}')
    text = "".join(pieces).lstrip("▁")
    (found,) = processor(lambda feed: {"logits": np.eye(2)[(feed["input_ids"] == 3) * 1]}, text, Call())
    assert [span.text for span in found.spans] == [text]


@pytest.mark.parametrize("filler", [0, 60])
@pytest.mark.parametrize(("no_answer", "score"), [(12.0, 0.0003), (8.0, 0.25), (0.0, 1.0)])
def test_no_answer_takes_its_share_of_the_score(filler, no_answer, score):
    """Windows without the answer say "no answer" loudly, and must not drown the one that has it."""
    processor = processor_of("question-answering", ["▁who", "▁cat", "▁sat"], max_length=24)

    def run(feed):
        logits = np.where(feed["input_ids"] == 4, 8.0, -8.0)
        logits[:, 0] = np.where((feed["input_ids"] == 4).any(1), no_answer, 20)
        return {"start_logits": logits, "end_logits": logits}

    (span,) = processor(run, "sat " * filler + "cat sat", Call(query="who"))[0].spans
    assert span.text.strip() == "cat" and span.score == pytest.approx(score, abs=1e-3)
