from collections import Counter

from onnxpress.data.reading import read_samples
from onnxpress.runtime import sample as roles


def test_a_query_keeps_all_its_documents_when_data_is_sampled():
    pairs = ((f"query {query}", f"document {document}") for query in range(300) for document in range(10))
    found = read_samples(pairs, roles.PAIRS, {}, 50)
    counts = Counter(sample.text for sample in found.samples)
    assert (list(counts.values()), found.available) == ([10] * 5, 3000)
    assert list(counts) != [f"query {query}" for query in range(5)]
