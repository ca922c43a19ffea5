"""A vector for each token of a query or a document, for late interaction as in ColBERT (Khattab and Zaharia 2020)."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import Encoding

from onnxpress.answer_kinds import VECTORS
from onnxpress.call import BATCH_SIZE, Call
from onnxpress.results import Prediction
from onnxpress.runtime.answer import Answer, Metric
from onnxpress.runtime.processors.model_files import ModelFiles
from onnxpress.runtime.processors.processor import Batch, Task, Usage, by_length
from onnxpress.runtime.processors.text import MAX_TOKENS, TextProcessor
from onnxpress.runtime.sample import TEXTS, Sample
from onnxpress.runtime.tasks.scoring import spearman
from onnxpress.runtime.tensors import Array, Tensors

ROLES, QUERY, DOCUMENT, OUTPUT = "multi_vector_config.json", "query", "document", "token_embeddings"
_QUERY_EVERY = 3  # about one in this many of the builder's samples becomes a query
_SCORED_DOCUMENTS = 128  # for each query


@dataclass(frozen=True)
class TextRole:
    """The encoding settings for one role: queries or documents."""

    max_length: int
    skipped_ids: Sequence[int] = ()  # tokens that get no vector, such as punctuation
    kept_ids: Sequence[int] = ()  # if there are any, only these get one
    # Query expansion pads a shorter text to this length. Each added token gets a vector, attended to or not.
    expand_to: int = 0
    expansion_id: int = 0
    attends: bool = False


class MultiVectorProcessor(TextProcessor):
    def __init__(self, task: Task, files: ModelFiles) -> None:
        super().__init__(task, files)
        self._roles = {name == QUERY: TextRole(**role) for name, role in files.json(ROLES).items()}
        self._tokenizers = {is_query: self.tokenizer.cut_to(role.max_length) for is_query, role in self._roles.items()}
        if self._roles[True].expand_to and not self._roles[True].attends:
            self.paddings, self.why_keep_padding = {}, "a query's expansion is read where its mask is 0"

    def sample(self, item: object, call: Call) -> Sample:
        return dataclasses.replace(super().sample(item, call), is_query=call.prompt_name == QUERY)

    def suited(self, sample: Sample) -> Sample:
        """Make a sample a query or a document, by a hash of its text. Of a pair, a query keeps the first text."""
        is_query = zlib.crc32(ascii((sample.text, sample.text_pair)).encode()) % _QUERY_EVERY == 0
        text = sample.text if is_query else sample.text_pair or sample.text
        return dataclasses.replace(sample, text=text, text_pair=None, is_query=is_query)

    def tokenize(self, sample: Sample) -> Encoding:
        prompt = self.tokenizer.settings.prompts[QUERY] if sample.is_query else sample.prompt
        return self._tokenizers[sample.is_query].tokenize(sample.text or "", None, prompt)

    def batches(self, samples: Sequence[Sample], size: int = BATCH_SIZE) -> Iterator[Batch]:
        tokens, roles = [self.tokenize(sample) for sample in samples], [self._roles[s.is_query] for s in samples]
        lengths = [max(len(row), role.expand_to) for row, role in zip(tokens, roles, strict=True)]
        for indices in by_length(lengths, size if self.pads_rows else 1, MAX_TOKENS):
            rows = [tokens[index] for index in indices]
            feed = self.tokenizer.pad(rows, lengths[indices[0]])
            for row, index in enumerate(indices):
                expansion = row, slice(len(tokens[index]), lengths[index])
                feed["input_ids"][expansion] = roles[index].expansion_id
                feed["attention_mask"][expansion] = roles[index].attends
            yield Batch(indices, feed, rows)

    def answer(self, sample: Sample, batch: Batch, outputs: Tensors, row: int) -> Answer:
        role, tokens = self._roles[sample.is_query], batch.tokens[row]
        ids = batch.feed["input_ids"][row, : max(len(tokens or ()), role.expand_to)]
        kept = ~np.isin(ids, role.skipped_ids) & np.isin(ids, role.kept_ids or ids)
        return Answer(np.array(outputs[OUTPUT][row, : len(ids)][kept], np.float32), sample, tokens)


def _max_sim(query: Answer, documents: Sequence[Answer]) -> Array:
    return np.array([(query.values @ document.values.T).max(1).sum() for document in documents])


def _rank_correlation(expected: Sequence[Answer], actual: Sequence[Answer]) -> float:
    """Return the mean Spearman correlation of two models' MaxSim scores.

    If there are no queries, or fewer than three documents, every sample takes that role.
    """
    usable = [index for index, answer in enumerate(expected) if len(answer.values)]
    queries = [index for index in usable if expected[index].sample.is_query] or usable
    documents = [index for index in usable if not expected[index].sample.is_query]
    documents = documents if len(documents) > 2 else usable
    step = -(-len(documents) // _SCORED_DOCUMENTS)
    correlations = [
        spearman(
            *(_max_sim(side[query], [side[i] for i in documents[number % step :: step]]) for side in (expected, actual))
        )
        for number, query in enumerate(queries)
    ]
    return float(np.mean(correlations)) if correlations else 0.0


TASK = Task(
    name="multi-vector-embedding",
    hub_name="feature-extraction",
    processor=MultiVectorProcessor,
    columns=dataclasses.replace(TEXTS, searches=True),
    outputs=(OUTPUT,),
    predict=lambda answer, processor: Prediction(vectors=tuple(map(tuple, answer.values.tolist()))),
    answer=VECTORS,
    metric=Metric(
        "MaxSim rank correlation", _rank_correlation, 0.98, "a rank correlation of {value:.4f} by MaxSim on {samples}"
    ),
    usage=Usage('["Where is Paris?"], prompt_name="query"'),
)
