import pytest
from PIL import Image

from onnxpress.data.reading import read_samples
from onnxpress.errors import OnnxpressError
from onnxpress.runtime import sample as roles


@pytest.fixture
def folder(tmp_path):
    for name in ("train/dog/b.PNG", "cat/a.png", "top.png", ".cache/c.png", "cat/._a.png", "__MACOSX/d.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (3, 2)).save(tmp_path / name)
    return tmp_path


def test_sub_folders_are_labels(folder, monkeypatch):
    (folder / "notes.txt").write_text("x")
    (folder / "cat" / "loop").symlink_to(folder)
    monkeypatch.chdir(folder)
    found = read_samples(".", roles.IMAGES, {}, 9)
    assert [(sample.image, sample.label) for sample in found.samples] == [
        (folder / "top.png", None),
        (folder / "cat/a.png", "cat"),
        (folder / "train/dog/b.PNG", "dog"),
    ]
    assert found.origin == folder.name
    assert "notes.txt" in found.notes[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "File Name,class\n../cat/a.png,1\n"), ("a.txt", "..\\cat\\a.png"), ("a.json", '["../cat/a.png"]')],
)
def test_paths_start_at_the_data_file(folder, name, content):
    (folder / "train" / name).write_text(content)
    assert read_samples(folder / "train" / name, roles.IMAGES, {}, 9).samples[0].image.samefile(folder / "cat/a.png")


def test_only_chosen_images_are_opened(folder):
    rows = [{"image": folder / "top.png", "label": number} for number in range(30)]
    chosen = [sample.label for sample in read_samples(rows, roles.IMAGES, {}, 3).samples]
    rows = [row if str(row["label"]) in chosen else {"image": "gone.png"} for row in rows]
    assert read_samples(rows, roles.IMAGES, {}, 3).available == 30
    with pytest.raises(OnnxpressError, match=r"item \d+: The image gone\.png does not exist"):
        read_samples(rows, roles.IMAGES, {}, 30)


def test_images_in_memory_and_single_files(folder):
    assert read_samples([Image.new("L", (3, 2))], roles.IMAGES, {}, 1).samples[0].image.mode == "RGB"
    assert read_samples(folder / "top.png", roles.IMAGES, {}, 1).samples[0].image == folder / "top.png"


def test_images_inside_parquet(folder):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    stored = [{"bytes": (folder / "top.png").read_bytes(), "path": "gone.png"}, {"bytes": None, "path": "top.png"}]
    parquet.write_table(arrow.table({"image": stored}), folder / "a.parquet")
    inside, beside = read_samples(folder / "a.parquet", roles.IMAGES, {}, 9).samples
    assert (inside.image.size, beside.image) == ((3, 2), folder / "top.png")


def test_the_wrong_data_for_the_task(folder):
    (folder / "empty").mkdir()
    for data, kind, message in [
        (folder, roles.TEXTS, "takes text"),
        (folder, roles.ARRAYS, "npz"),
        (folder / "empty", roles.IMAGES, "no images"),
        (["https://example.com/a.png"], roles.IMAGES, "not downloaded"),
    ]:
        with pytest.raises(OnnxpressError, match=message):
            read_samples(data, kind, {}, 1)


@pytest.mark.parametrize("wanted", [roles.IMAGES, roles.TEXTS])
def test_a_photo_in_another_format_matters_only_in_the_column_that_is_read(folder, wanted):
    rows = [{"original": folder / "top.heic", "image": folder / "top.png", "text": "A lake."}]
    found = read_samples(rows, wanted, {}, 9)
    assert found.available == 1 and "heic" not in " ".join(found.notes)


def test_a_folders_photo_in_another_format_is_skipped_with_a_note(folder):
    (folder / "phone.heic").write_bytes(bytes(40))
    found = read_samples(folder, roles.IMAGES, {}, 9)
    assert found.available == 3 and "phone.heic" in " ".join(found.notes)
