import json
import random

import pytest
from tiny_models import save_bert

import onnxpress

PROMPTS = {"query": "good ? ", "document": "the film . "}


def _words(chance, count):
    return " ".join("".join(chance.choices("abcdefghijklmnop", k=chance.randint(1, 3))) for _ in range(count))


@pytest.fixture(scope="module")
def rows():
    """Twelve queries with five documents each. A relevant document starts with its query."""
    chance, found = random.Random(0), []
    for _ in range(12):
        query = _words(chance, 4)
        for place in range(5):
            document = f"{query} {_words(chance, 2)}" if place < 2 else _words(chance, 6)
            found.append({"query": query, "document": document, "label": int(place < 2)})
    return found


@pytest.fixture(scope="module")
def pairs(rows, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "pairs.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    from sentence_transformers import SentenceTransformer

    folder = tmp_path_factory.mktemp("embedder")
    SentenceTransformer(str(save_bert(folder / "base")), prompts=PROMPTS).save(str(folder / "model"))
    return folder / "model"


@pytest.fixture(scope="module")
def built(embedder, pairs):
    return onnxpress.build(embedder, embedder.parent / "out", precision="fp32,int8", data=pairs, samples=32)
