"""`run --data`, `embed`, and pickling."""

import csv
import json
import pickle
import shutil
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from released_bundles import KEPT, assert_same
from tiny_models import command

import onnxpress
from onnxpress.pipeline import bulk
from onnxpress.runtime.processors.image import dummy_image

BUNDLES = KEPT / "format-2"
TEXTS = ["the good film " * (number % 7) + f"a{number}" for number in range(1100)]


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


READERS = {
    "jsonl": lambda path: [(row["id"], row["vector"]) for row in lines(path)],
    "csv": lambda path: [(row["id"], json.loads(row["vector"])) for row in table(path)],
    "parquet": lambda path: [(row["id"], row["vector"]) for row in pyarrow.parquet.read_table(path).to_pylist()],
    "npy": lambda path: [(f"k{number}", row) for number, row in enumerate(np.load(path))],
}


@pytest.mark.parametrize("suffix", READERS)
def test_every_row_comes_out_in_order_with_its_id(tmp_path, suffix):
    ids = [f"k{number}" for number in range(len(TEXTS))]
    columns = {"label": [[1]] * len(ids), "text": TEXTS, "key": ids}  # a label that `build` would refuse
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "in.parquet")
    result = onnxpress.run(
        BUNDLES / "embedder", data=tmp_path / "in.parquet", output=tmp_path / f"o.{suffix}", column="id=key"
    )
    found_ids, vectors = zip(*READERS[suffix](result.output), strict=True)
    assert (result.rows, result.failed, list(found_ids)) == (len(TEXTS), 0, ids)
    np.testing.assert_allclose(vectors, [item.vector for item in onnxpress.run(BUNDLES / "embedder", TEXTS)], atol=1e-5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.parquet", f"o.{suffix}"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": \n{"text": "b"}\n{"text": [1]}\n{"text": ""}\n'),
        ("a.csv", "text,n\na,1\nx,y,z\nb,2\n1,2,3\n,4\n"),
    ],
)
def test_an_unreadable_row_keeps_its_place_and_is_reported_by_number(tmp_path, capsys, name, content):
    (tmp_path / name).write_text(content)
    done = command(capsys, "run", BUNDLES / "embedder", "--data", tmp_path / name, "-o", tmp_path / "o.npy")
    first = 2 + name.endswith("csv")
    assert done.status == 1 and all(f"line {first + step}" in done.out for step in (0, 2, 3)) and "3 FAILED" in done.out
    found = np.load(tmp_path / "o.npy")
    assert np.isnan(found).all(1).tolist() == [False, True, False, True, True]
    np.testing.assert_allclose(found[[0, 2]], onnxpress.load(BUNDLES / "embedder").embed(["a", "b"]), atol=1e-5)


def test_a_damaged_image_fails_alone_and_files_go_by_their_paths(tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    for name in ("a.jpg", "sub/c.jpg"):
        dummy_image((40, 30)).save(tmp_path / "in" / name)
    (tmp_path / "in/b.jpg").write_text("no image")
    onnxpress.run(BUNDLES / "images", data=tmp_path / "in", output=tmp_path / "o.jsonl")
    found = [(row["id"], bool(row["error"])) for row in lines(tmp_path / "o.jsonl")]
    assert found == [("a.jpg", False), ("b.jpg", True), ("sub/c.jpg", False)]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("name", sorted(path.stem for path in BUNDLES.glob("*.json")))
def test_every_task_can_be_written(tmp_path, monkeypatch, name, suffix):
    monkeypatch.chdir(BUNDLES)
    call = json.loads((BUNDLES / f"{name}.json").read_bytes())["call"]
    inputs = call.pop("inputs")
    inputs = [inputs] if isinstance(inputs, str) else inputs
    inputs = [{"audio": item} for item in inputs] if name in ("speller", "transcriber") else inputs
    result = onnxpress.run(name, data=inputs, output=tmp_path / f"o.{suffix}", **call)
    assert (result.rows, result.failed) == (len(inputs), 0)


def test_pairs_offsets_and_arrays(tmp_path):
    (tmp_path / "pairs.csv").write_text("id,query,document\n7,good?,the film\n")
    onnxpress.run(BUNDLES / "ranker", data=tmp_path / "pairs.csv", output=tmp_path / "o.jsonl")
    score = onnxpress.run(BUNDLES / "ranker", "the film", query="good?")[0].score
    assert lines(tmp_path / "o.jsonl") == [{"id": "7", "score": score, "truncated": False, "error": None}]

    (tmp_path / "texts.txt").write_text(text := "   " + "the good film , " * 15)
    onnxpress.run(BUNDLES / "tagger", data=tmp_path / "texts.txt", output=tmp_path / "o.jsonl")
    spans = lines(tmp_path / "o.jsonl")[0]["spans"]
    assert spans and all(text[span["start"] : span["end"]] == span["text"] for span in spans)

    feed = json.loads((BUNDLES / "arrays.json").read_bytes())["call"]["inputs"]
    np.savez_compressed(tmp_path / "a.npz", **{k: np.repeat(v, 3, 0) for k, v in feed[0].items()})
    assert onnxpress.run(BUNDLES / "arrays", data=tmp_path / "a.npz", output=tmp_path / "o.jsonl").rows == 3 * len(
        next(iter(feed[0].values()))
    )


def test_no_cell_can_become_a_formula(tmp_path):
    ids = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t=1", "a;=1", "-5"]
    onnxpress.run(BUNDLES / "classifier", data=[{"id": id, "text": "a"} for id in ids], output=tmp_path / "o.csv")
    assert [row["id"] for row in table(tmp_path / "o.csv")] == [*(f"'{id}" for id in ids[:-2]), *ids[-2:]]
    assert '"a;=1"' in (tmp_path / "o.csv").read_text()


def test_the_output_appears_whole_or_not_at_all(tmp_path):
    (output := tmp_path / "o.jsonl").write_text('"old"')

    def interrupted():
        yield from TEXTS
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        onnxpress.run(BUNDLES / "embedder", data=interrupted(), output=output)
    for keywords, mentions in [
        ({"data": output, "output": output}, "the data itself"),
        ({"data": [{"text": ""}], "output": output}, "None of the first 1 rows"),
        ({"data": TEXTS, "output": tmp_path / "o.xlsx"}, ".parquet"),
        ({"data": TEXTS}, "go together"),
    ]:
        with pytest.raises(onnxpress.OnnxpressError, match=mentions):
            onnxpress.run(BUNDLES / "embedder", **keywords)
    assert list(tmp_path.iterdir()) == [output] and output.read_text() == '"old"'


def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "_TEXTS_AT_ONCE", 32)

    def peak(rows):
        (tmp_path / "in.jsonl").write_text('{"text": "a"}\n' * rows)
        tracemalloc.start()
        onnxpress.run(BUNDLES / "embedder", data=tmp_path / "in.jsonl", output=tmp_path / "o.csv")
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(9000) < peak(3000) + 200_000  # the peak levels off only after a few thousand rows


def test_only_an_embedder_embeds():
    with pytest.raises(onnxpress.OnnxpressError, match="no vector"):
        onnxpress.load(BUNDLES / "classifier").embed("a")


@pytest.mark.parametrize("name", ["embedder", "translator"])
def test_a_pickled_model_needs_no_folder(tmp_path, name):
    model = onnxpress.load(shutil.copytree(BUNDLES / name, tmp_path / "b"), threads=1)
    content = pickle.dumps(model)
    shutil.rmtree(tmp_path / "b")
    assert pickle.loads(pickle.dumps(pickle.loads(content)))("the film") == model("the film")
    shutil.copytree(BUNDLES / "ranker", tmp_path / "b")
    with pytest.raises(onnxpress.OnnxpressError, match="has changed"):
        pickle.dumps(model)


@pytest.mark.parametrize(
    "name", ["sparse", "multi-vector", "classifier", "tagger", "generator", "translator", "trimmed", "pruned"]
)
def test_each_kind_of_answer_is_the_same_in_parquet_as_in_json(tmp_path, name):
    for suffix in ("jsonl", "parquet"):
        assert not onnxpress.run(KEPT / "format-3" / name, data=TEXTS[:3], output=tmp_path / f"o.{suffix}").failed
    rows = pyarrow.parquet.read_table(tmp_path / "o.parquet").to_pylist()
    for row in rows:
        if "sparse" in row:  # Arrow gives a map as pairs, and JSON's keys are texts
            row["sparse"] = {str(token): weight for token, weight in row["sparse"]}
    assert_same(rows, lines(tmp_path / "o.jsonl"), 1e-5)
