import pytest

from onnxpress.samples.reading import read_samples
from onnxpress.samples.sample import Kind


@pytest.fixture(scope="session")
def read_file(tmp_path_factory):
    """Writes a file and reads its samples. Keyword arguments name columns."""
    folder = tmp_path_factory.mktemp("data")

    def read(name, content, kind=Kind.TEXT, limit=100, **columns):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_samples(folder / name, kind, columns, limit)

    return read
