import pytest

from onnxpress.data.reading import read_samples
from onnxpress.runtime import sample as roles


@pytest.fixture(scope="session")
def read_file(tmp_path_factory):
    """Writes a file and reads its samples. Keyword arguments name columns."""
    folder = tmp_path_factory.mktemp("data")

    def read(name, content, kind=roles.TEXTS, limit=100, **columns):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_samples(folder / name, kind, columns, limit)

    return read
