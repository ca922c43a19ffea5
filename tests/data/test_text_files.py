import csv
import io
import json
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxpress.data.formats import json_files
from onnxpress.data.reading import read_samples
from onnxpress.errors import OnnxpressError
from onnxpress.runtime import sample as roles

RECORDS = [{"text": "Café, €5", "label": 1}, {"text": 'a "b"; c', "label": 0}]
EXPECTED = [("Café, €5", "1"), ('a "b"; c', "0")]
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def table(records, separator=",", **options):
    out = io.StringIO()
    writer = csv.DictWriter(out, records[0], delimiter=separator, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(records)
    return out.getvalue()


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def columns_of(records):
    return {name: [record[name] for record in records] for name in records[0]}


def in_every_format(records):
    return [
        ("a.csv", table(records)),
        ("a.CSV", table(records, ";")),
        ("a.csv", table(records, "|", quoting=csv.QUOTE_ALL)),
        ("a.tsv", table(records, "\t")),
        ("a.txt", table(records, "\t")),
        ("a.jsonl", json_lines(records)),
        ("a.jsonl", json.dumps(records, indent=1)),
        ("a.json", json_lines(records)),
        ("a.json", json.dumps(records)),
        ("a.json", json.dumps({"version": [1], "data": records})),
        ("a.json", json.dumps(columns_of(records))),
        ("a.json", json.dumps({name: dict(enumerate(items)) for name, items in columns_of(records).items()})),
        ("a.json", json.dumps({"columns": list(records[0]), "data": [list(one.values()) for one in records]})),
    ]


def labelled(found):
    return [(sample.text, sample.label) for sample in found.samples]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\n\n"])
def test_encodings_and_line_ends_change_nothing(read_file, encoding, line_end):
    for name, content in in_every_format(RECORDS):
        assert labelled(read_file(name, content.replace("\n", line_end).encode(encoding))) == EXPECTED
    found = read_file("a.txt", f"é one{line_end} two ".encode(encoding))
    assert labelled(found) == [("é one", None), ("two", None)]
    assert len(found.notes) == (encoding == "cp1252") + (line_end == "\n\n")  # a skipped blank line is reported


@pytest.mark.parametrize("text", ["Try:\n```python\nx = 1\n```\nand see", "```\n```", "end\x1a", "\x1b[31mred"])
def test_what_is_in_a_value_stays_in_it(read_file, text):
    records = [{"label": 1, "text": text}]
    for name, content in in_every_format(records):
        assert labelled(read_file(name, content.rstrip("\n"))) == [(text, "1")]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("before", [65_530, 65_531, 65_532, 300_000])
def test_the_first_accent_may_come_anywhere(read_file, encoding, before):
    text = ("a fine film " * 30_000)[:before] + " café très bon"
    assert labelled(read_file("a.txt", text.encode(encoding))) == [(text, None)]


@pytest.mark.parametrize(
    "text",
    ["It\u2019s fine", "Müller", "£5 for a señor", "çà et là, où ça?", "so… good", "Größe", "não é ação", "Århus"],
)
@pytest.mark.parametrize("others", [0, 20, 2000])
def test_western_text_is_read_however_few_its_accents(read_file, text, others):
    content = text + "\nThe plot was thin, but we stayed to the end." * others
    assert read_file("a.txt", content.encode("cp1252"), limit=9999).samples[0].text == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Жизнь прекрасна и удивительна", "cp1251"),
        ("今日はとても良い天気ですね", "cp932"),
        ("今天天气很好我们去公园", "gbk"),
        ("오늘 날씨가 정말 좋네요", "cp949"),
        ("Zażółć gęślą jaźń, to jest świetny film", "cp1250"),
    ],
)
def test_other_code_pages_are_not_read_as_western(read_file, text, encoding):
    with pytest.raises(OnnxpressError, match=r"(?i)save (it|the file) as UTF-8"):
        read_file("a.csv", f"text\n{text}\n".encode(encoding))


@pytest.mark.parametrize("label", ["question", "Review", "comment", "text", "message", "document"])
@pytest.mark.parametrize(
    "layout",
    [
        "{0}{s}What time is it?\nstatement{s}It is late.\n",
        "What time is it{s}{0}\nIt is late{s}statement\n",
        "{0}{s}why\nstatement{s}it is late\n{0}{s}who\n",
        "{0}{s}why\nstatement{s}it is late\nstatement{s}so be it\n",
        "7{s}{0}{s}why\n8{s}statement{s}because\n",
        "{0}{s}query{s}why\n{0}{s}other{s}who\n",
        "{0}{s}何時ですか。\nstatement{s}遅い\n",
    ],
)
def test_a_first_label_is_not_taken_for_a_header(read_file, label, layout):
    for name, separator in (("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t"), ("a.txt", "\t")):
        with pytest.raises(OnnxpressError, match=f"line 1: '{label}' looks like a label.* Add a header row"):
            read_file(name, layout.format(label, s=separator))


@pytest.mark.parametrize(
    ("content", "columns", "texts"),
    [
        ("question,answer\nWhat time is it?,It is late.\n", {}, ["What time is it?"]),
        ("question,How sure are you?\nWhat time is it?,very\n", {}, ["What time is it?"]),
        ("query,notes\nshoes,red ones for running\nhats,a warm one\n", {}, ["shoes", "hats"]),
        ("text,label,0\ngood,1,5\n", {}, ["good"]),
        ("id,text\n1,text\n2,this one is longer\n", {}, ["text", "this one is longer"]),
        ("question,What did they say?\nwhy,no\n", {"text": "question"}, ["why"]),
    ],
)
def test_a_real_header_is_not_taken_for_values(read_file, content, columns, texts):
    assert [sample.text for sample in read_file("a.csv", content, **columns).samples] == texts


@SEEDED
@given(st.lists(st.text("ab é\"',;|\n\\\u2028😀", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=12))
def test_every_format_gives_the_same_choice(read_file, texts):
    records = [{"text": text, "label": str(number)} for number, text in enumerate(texts)]
    expected = labelled(read_samples(records, roles.TEXTS, {}, 5))
    assert expected == [(texts[number], str(number)) for number in sorted({int(label) for _, label in expected})]
    assert len(expected) == min(5, len(texts))
    for name, content in in_every_format(records):
        found = read_file(name, content, limit=5)
        assert (labelled(found), found.available, found.origin) == (expected, len(texts), name)


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize(
    "layout",
    [
        "sep={s}\n{table}",
        "My reviews{s}\n{s}\n{table}",
        "Review\n{table}",
        "# text, exported\nDate{s}2024\n\n{table}",
        "{table}{s}\n \n",
        "{table}text{s}label\n",
    ],
)
def test_what_surrounds_a_table_is_skipped(read_file, separator, layout):
    assert labelled(read_file("a.csv", layout.format(s=separator, table=table(RECORDS, separator)))) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", 'text\none, two\n"three, four"\nquestion, anyone\n', ["one, two", "three, four", "question, anyone"]),
        ("a.csv", "Review\ntext,id\na,1\nb,2\n", ["a", "b"]),
        ("a.csv", 'id, text,\n1, "a, b",\n', ["a, b"]),
        ("a.csv", "text,label\nTotal,1\nb,0\n", ["Total", "b"]),
        ("a.csv", "text,label\n" + "x" * 200_000 + ",1\n", ["x" * 200_000]),
        ("a.tsv", 'text\tlabel\n"Hi," he said\t1\n', ['"Hi," he said']),
        ("a.tsv", 'text\tlabel\n" open\t1\nclose "\t0\n', ['" open', 'close "']),
        ("a.json", '["a", "", "b"]', ["a", "b"]),
        ("a.json", '{"x": {"text": "a"}, "y": {"text": "b"}}', ["a", "b"]),
        ("a.json", '{"tokens": ["a", "b"], "tags": ["O", "O"]}', ["a b"]),
        ("a.jsonl", '{"text": 42}\n{"Text ": "half \\ud83d"}', ["42", "half \ufffd"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unusual_but_clear_files(read_file, name, content, texts):
    usual_limit = csv.field_size_limit()
    assert [sample.text for sample in read_file(name, content).samples] == texts
    assert csv.field_size_limit() == usual_limit


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "\n \n", "no rows"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "good,1\nwhy,question\nbad,0\n", "header row"),
        ("a.csv", "text,label\na,1\nb, c,0\n", "line 3: there are 3 fields"),
        ("a.csv", "text,label,,\nb, c,0,\n", "line 2: there are 4 fields"),
        ("a.csv", 'text,label\n"a\nb",1\n"c,0\nd,1\n', "line 4: a quoted value"),
        ("a.csv", 'text,label\n"' + "a\n" * 600_000, "line 2: .* 1,000,000 characters"),
        ("a.csv", "text,text\na,b\n", "More than one column"),
        ("a.csv", b"PK\x03\x04abc", "Excel"),
        ("a.XLSX", b"PK\x03\x04abc", "CSV UTF-8"),
        ("a.csv.gz", b"\x1f\x8b\x08", "Unpack"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.yaml", "a: b", r"\.jsonl"),
        ("a.txt", bytes(range(256)), "binary"),
        ("a.txt", b"ok\n" + "жизнь".encode("cp1251"), "(?i)save (it|the file) as UTF-8"),
        ("a.txt", "é".encode() + b"\xe9 ", "(?i)save (it|the file) as UTF-8"),
        ("a.txt", "un café\n".encode() + "très bon, à la crème\n".encode("cp1252"), "more than one encoding"),
        ("a.txt", "abc".encode("utf-16")[:-1], "damaged"),
        ("a.txt", "x" * 1_000_001, "1,000,000 characters"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', "line 3, column"),
        ("a.json", '[\n{"text": "a"},\n]', "line [23], column"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"text": ' + "9" * 5000 + "}", "digits"),
        ("a.jsonl", '{"text": ["a"]}', "line 1: .* is not text"),
        ("a.json", "3", "holds only 3"),
        ("a.json", '[["a", 1]]', "item 1: .* not a pair"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "several lists"),
        ("a.json", '{"text": ["a", "b"], "label": [1]}', "different lengths"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_file_gets_its_cause(read_file, name, content, message):
    with pytest.raises(OnnxpressError, match=message):
        read_file(name, content)


@pytest.mark.parametrize("path", ["nowhere.csv", "", "a\0b", "~$a.csv", "a long text " * 500], ids=range(5))
def test_a_bad_path_is_refused(path):
    with pytest.raises(OnnxpressError, match="path"):
        read_samples(path, roles.TEXTS, {}, 1)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a1,['\" ", max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["text", "label", "score", "tokens", "tags", "image", "columns", "data"]), inner
        )
    ),
    max_leaves=8,
)
KINDS = [roles.TEXTS, roles.PAIRS, roles.IMAGES, roles.SPEECH, roles.ARRAYS]
PIECES = st.sampled_from([b"text", b"label", b"tokens", b"sep=", *(bytes([byte]) for byte in b',;\t"\n\r []{}1\xff\0')])


@settings(SEEDED, max_examples=200)
@given(JSON_VALUES.map(json.dumps) | st.lists(PIECES).map(b"".join), st.sampled_from(KINDS))
def test_any_content_gives_samples_or_our_error(read_file, content, kind):
    for suffix in ("csv", "tsv", "txt", "json", "jsonl", "npz"):
        try:
            outcome = read_file(f"a.{suffix}", content, kind).samples
        except OnnxpressError as error:
            outcome = str(error)
        assert outcome


def test_a_large_json_file_must_have_a_record_on_each_line(read_file, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_WHOLE_BYTES", 10)
    assert labelled(read_file("a.json", json_lines(RECORDS))) == EXPECTED
    with pytest.raises(OnnxpressError, match="JSON Lines"):
        read_file("a.json", json.dumps(RECORDS))


@pytest.mark.parametrize(("name", "write"), [("a.csv", table), ("a.jsonl", json_lines)])
def test_a_large_file_is_sampled_evenly_and_not_held(read_file, name, write):
    content = write([{"text": "x" * 1000, "label": number} for number in range(4000)]).encode()
    tracemalloc.start()
    found = read_file(name, content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(content) / 3
    assert 35 < sum(int(sample.label) < 2000 for sample in found.samples) < 65


def test_parquet_gives_the_same_choice(read_file):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    records = [{"vector": [0.5], "Text": f"text {number}", "label": number} for number in range(500)]
    out = io.BytesIO()
    parquet.write_table(arrow.Table.from_pylist(records), out, row_group_size=70)
    assert labelled(read_file("a.parquet", out.getvalue())) == labelled(read_samples(records, roles.TEXTS, {}, 100))
    with pytest.raises(OnnxpressError, match="cannot be read as Parquet"):
        read_file("a.parquet", out.getvalue()[:-20])


def test_parquet_without_pyarrow_names_the_package(read_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(OnnxpressError, match="pip install pyarrow"):
        read_file("a.parquet", b"PAR1")
