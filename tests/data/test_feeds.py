import contextlib
import io

import numpy as np
import pytest

from onnxpress.data.formats import feeds
from onnxpress.data.reading import read_samples
from onnxpress.errors import OnnxpressError
from onnxpress.runtime import sample as roles

ROWS = np.arange(300, dtype=np.float32).reshape(50, 2, 3)


def npz(save=np.savez, **arrays):
    out = io.BytesIO()
    save(out, **arrays)
    return out.getvalue()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("stored", [ROWS, np.asfortranarray(ROWS), ROWS.astype(">f4")])
def test_rows_keep_a_batch_axis_and_stay_together(read_file, save, stored):
    found = read_file("a.npz", npz(save, x=stored, number=np.arange(50), rate=np.int64(8)), roles.ARRAYS, limit=7)
    as_texts = read_samples(map(str, range(50)), roles.TEXTS, {}, 7).samples
    assert found.available == 50
    for sample, text in zip(found.samples, as_texts, strict=True):
        assert sample.feed["number"].tolist() == [int(text.text)]
        assert sample.feed["rate"].tolist() == 8
        np.testing.assert_array_equal(sample.feed["x"], ROWS[sample.feed["number"]], strict=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npz(x=np.array([{}])), "nothing is unpickled"),
        (npz(x=ROWS, y=ROWS[:3]), "x has 50, y has 3"),
        (npz(x=ROWS[:0]), "no rows"),
        (npz(), "no rows"),
        (npz(x=ROWS)[:500], "cannot be read"),
        (npz(x=ROWS).replace(b"(50,", b"(99,"), "cannot be read"),
    ],
    ids=range(6),
)
def test_a_bad_npz_file_gets_its_cause(read_file, content, message):
    with pytest.raises(OnnxpressError, match=message):
        read_file("a.npz", content, roles.ARRAYS)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_anywhere_gives_the_right_rows_or_our_error(read_file, save):
    content = npz(save, x=ROWS[:2])
    for place in range(len(content)):
        damaged = content[:place] + bytes([content[place] ^ 0x41]) + content[place + 1 :]
        with contextlib.suppress(OnnxpressError):
            assert read_file("a.npz", damaged, roles.ARRAYS).samples[1].feed["x"].tolist() == ROWS[1:2].tolist()


def test_only_chosen_rows_count_towards_the_limit(read_file, monkeypatch):
    monkeypatch.setattr(feeds, "MAX_LOADED_BYTES", ROWS[:5].nbytes)
    assert len(read_file("a.npz", npz(x=ROWS), roles.ARRAYS, limit=5).samples) == 5
    with pytest.raises(OnnxpressError, match="--samples"):
        read_file("a.npz", npz(x=ROWS), roles.ARRAYS, limit=6)


def test_given_feeds_are_kept_whole_and_copied():
    def batches():
        buffer = np.zeros((2, 1))
        for number in range(2):
            buffer[:] = number
            yield {"x": buffer}

    found = read_samples(batches(), roles.ARRAYS, {}, 9)
    assert [sample.feed["x"].tolist() for sample in found.samples] == [[[0], [0]], [[1], [1]]]
    assert read_samples({"x": [[1, 2]]}, roles.ARRAYS, {}, 9).samples[0].feed["x"].shape == (1, 2)


@pytest.mark.parametrize("value", [None, [[1], [1, 2]], {"a": 1}])
def test_what_is_not_an_array_is_named(value):
    with pytest.raises(OnnxpressError, match="item 1: 'x'"):
        read_samples([{"x": value}], roles.ARRAYS, {}, 1)
