import pytest

from onnxpress.export.hub import Checkpoint, find_files
from onnxpress.export.source import SourceOptions


@pytest.mark.parametrize(
    ("card", "licence"),
    [
        (b"---\r\nlicense: mit\r\n---\r\n", {"license": "mit"}),
        (b"---\nlicense: [mit]\n---\n", {"license": "mit"}),
        (
            b"---\nlicense: other\nlicense_name: a\nlicense_link: LICENSE\n---\n",
            {"license": "other", "license_name": "a"},
        ),
        (b"---\nlicense: [\n---\n", {}),
        (b"---\n- a list\n---\n", {}),
        (b"---\nlicense: {a: 1}\n---\n", {}),
        (b"\xff\xfe", {}),
        (b"license: mit", {}),
        (None, {}),
    ],
)
def test_no_card_stops_a_build(tmp_path, card, licence):
    if card is not None:
        (tmp_path / "README.md").write_bytes(card)
    assert Checkpoint(SourceOptions(str(tmp_path)), tmp_path, on_hub=False).licence() == licence


@pytest.mark.hub
def test_a_hub_models_card_is_fetched():
    assert find_files(SourceOptions("sentence-transformers/all-MiniLM-L6-v2")).licence() == {"license": "apache-2.0"}
