import numpy as np
import pytest

import onnxpress


@pytest.mark.hub
def test_minilm_from_the_hub(tmp_path):
    result = onnxpress.build("sentence-transformers/all-MiniLM-L6-v2", tmp_path / "out")
    (file,) = result.files
    counts = {report.name: (report.count, report.candidates) for report in result.rewrites}
    assert result.passed
    assert (counts["attention"], counts["matmuls run without padding"]) == ((6, 6), (36, 36))
    assert file.fidelity.db > 24
    assert file.size < 0.26 * result.original_size

    texts = ["A man is playing a guitar.", "Someone plays an instrument.", "Interest rates rose again."]
    guitar, instrument, rates = np.array([prediction.vector for prediction in onnxpress.run(result.bundle, texts)])
    assert guitar @ instrument > guitar @ rates + 0.3
