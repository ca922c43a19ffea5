"""`run --data` writes one row for each row of the data, with the id that it had."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from released_bundles import KEPT

import onnxpress

BUNDLES = KEPT / "format-2"


def ran(tmp_path, data, bundle="embedder", **options):
    result = onnxpress.run(BUNDLES / bundle, data=data, output=tmp_path / "out.jsonl", **options)
    lines = result.output.read_text(encoding="utf-8").splitlines()
    return result, [json.loads(line, parse_constant=pytest.fail) for line in lines]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "text\ngood\n\nbad\n", ["good", None, "bad"]),
        ("a.csv", 'text\ngood\n""\nbad\n', ["good", None, "bad"]),
        ("a.csv", "n,text\n1,good\n,\n3,bad\n", ["good", None, "bad"]),
        ("a.csv", "text\ngood\ntext\nbad\n", ["good", "text", "bad"]),
        ("a.csv", "text,n\ngood,1\nTotal,1\n", ["good", "Total"]),
        ("a.csv", "text,kind\ngood,question\nbad,answer\n", ["good", "bad"]),
        ("a.txt", "good\n\nbad\n", ["good", None, "bad"]),
        ("a.jsonl", '{"text": "good"}\n{}\n{"text": null}\n{"text": "bad"}\n', ["good", None, None, "bad"]),
    ],
)
def test_no_row_vanishes(tmp_path, name, content, texts):
    (tmp_path / name).write_text(content, encoding="utf-8")
    result, rows = ran(tmp_path, tmp_path / name)
    model = onnxpress.load(BUNDLES / "embedder")
    assert [bool(row.get("error")) for row in rows] == [text is None for text in texts]
    np.testing.assert_allclose(
        [row["vector"] for row in rows if not row.get("error")], model.embed(list(filter(None, texts))), atol=1e-5
    )
    assert any(note.startswith("Columns used") for note in result.notes) or name == "a.txt"


def test_a_ragged_row_keeps_its_id(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\nx,good\ny,bad,film\nz,good\n", encoding="utf-8")
    _, rows = ran(tmp_path, tmp_path / "a.csv")
    assert [(row["id"], bool(row.get("error"))) for row in rows] == [("x", False), ("y", True), ("z", False)]


def test_offsets_count_carriage_returns(tmp_path):
    text = "the good film ,\r\n" * 15
    (tmp_path / "a.csv").write_bytes(f'text\r\n"{text}"\r\n'.encode())
    _, (row,) = ran(tmp_path, tmp_path / "a.csv", "tagger")
    assert row["spans"] and all(text[span["start"] : span["end"]] == span["text"] for span in row["spans"])


def test_a_bad_byte_is_named_by_its_line(tmp_path):
    (tmp_path / "a.csv").write_bytes("text\ncafé\nthé\n".encode() + b"\xff\n")
    with pytest.raises(onnxpress.OnnxpressError, match="line 4"):
        ran(tmp_path, tmp_path / "a.csv")


@pytest.mark.parametrize(
    "ids",
    [pyarrow.array([1, 2**64 - 1], pyarrow.uint64()), pyarrow.array([b"\xff\0", b"a"]), pyarrow.array(["=1", "07"])],
)
def test_parquet_gives_ids_back_as_they_came(tmp_path, ids):
    pyarrow.parquet.write_table(pyarrow.table({"id": ids, "text": ["good", "bad"]}), tmp_path / "in.parquet")
    onnxpress.run(BUNDLES / "embedder", data=tmp_path / "in.parquet", output=tmp_path / "out.parquet")
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet")["id"].to_pylist() == ids.to_pylist()


def test_an_id_that_csv_must_change_is_mentioned(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n=1,good\n", encoding="utf-8")
    result = onnxpress.run(BUNDLES / "embedder", data=tmp_path / "a.csv", output=tmp_path / "out.csv")
    assert any(".jsonl" in note for note in result.notes)


def test_every_photo_gets_a_row_and_further_pages_are_marked(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    page = Image.new("RGB", (20, 20))
    page.save(folder / "a.png")
    (folder / "b.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    page.save(folder / "c.tiff", save_all=True, append_images=[page])
    _, rows = ran(tmp_path, folder, "images")
    found = [(row["id"], bool(row.get("error")), bool(row.get("truncated"))) for row in rows]
    assert found == [("a.png", False, False), ("b.heic", True, False), ("c.tiff", False, True)]


def test_a_closed_pipe_for_the_progress_is_not_blamed_on_the_output(tmp_path):
    def progress(stage, done):
        raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        onnxpress.run(BUNDLES / "embedder", data=["good"], output=tmp_path / "out.jsonl", progress=progress)
    assert list(tmp_path.iterdir()) == []
