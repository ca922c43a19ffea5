"""Both towers of a tiny CLIP and SigLIP, held to Transformers itself."""

import json

import pytest
import torch
import transformers
from tiny_models import command
from tiny_senses import save_towers

import onnxpress
from onnxpress.data.built_in import built_in_samples
from onnxpress.evaluation.sampling import choose_samples, split_samples
from onnxpress.export.opening import open_source
from onnxpress.export.source import SourceOptions
from onnxpress.pipeline.building.samples import _with_candidates_from_data
from onnxpress.runtime.processors.candidates import built_in_candidates
from onnxpress.runtime.sample import Kind

TASK = "zero-shot-image-classification"
PHOTOS = [sample.image for sample in built_in_samples(Kind.IMAGE).samples]


def expected_scores(folder, photo, labels):
    model = transformers.AutoModel.from_pretrained(folder)
    is_siglip = isinstance(model, transformers.SiglipModel)
    padding = {"padding": "max_length", "max_length": 40} if is_siglip else {"padding": True}
    prompts = [f"This is a photo of {label}." for label in labels]
    texts = transformers.AutoTokenizer.from_pretrained(folder)(prompts, return_tensors="pt", **padding)
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(photo, return_tensors="pt")
    with torch.no_grad():
        (logits,) = model(**texts, **pixels).logits_per_image
    scores = logits.sigmoid() if is_siglip else logits.softmax(0)
    return pytest.approx(dict(zip(labels, scores.tolist(), strict=True)), abs=1e-4)


def scores(prediction):
    return {label.label: label.score for label in prediction.labels}


def test_clip_is_judged_on_the_datas_labels_and_runs_without_padding(tmp_path, capsys):
    folder = save_towers(tmp_path / "model", "CLIP")
    data = [{"image": photo, "label": ["good film", "cat", "Cat"][index % 3]} for index, photo in enumerate(PHOTOS)]
    options = {"precision": "fp32,int8", "data": data, "samples": 16, "min_agreement": 0}
    result = onnxpress.build(folder, tmp_path / "out", task=TASK, **options)
    assert result.passed
    assert result.files[1].fidelity.db > 20
    assert result.files[0].fidelity.score.samples == 8
    counts = {report.name: report.count for report in result.rewrites}
    assert counts["matmuls run without padding"] > 0 < counts["matmuls cut to the rows that are read"]
    assert onnxpress.verify(result.bundle).passed
    assert onnxpress.verify(result.bundle, data=data, samples=8).comparisons[0].fidelity.score.samples == 8

    model = onnxpress.load(result.bundle, precision="fp32")
    (usual,) = model(PHOTOS[0])
    assert set(scores(usual)) == set(built_in_candidates(Kind.IMAGE, "default"))
    labels = ["a", "the bad dog", "{b}"]
    for photo, prediction in zip(PHOTOS, model(PHOTOS[:2], labels=labels), strict=False):
        assert scores(prediction) == expected_scores(folder, photo, labels)
    assert [model(PHOTOS[0], labels=[text])[0].truncated for text in ("a", "a " * 50)] == [False, True]

    PHOTOS[0].save(photo := tmp_path / "photo.png")
    finished = command(capsys, "run", result.bundle, photo, "--labels", "x, y", "--json")
    assert {label["label"] for label in json.loads(finished.out)[0]["labels"]} == {"x", "y"}
    for bad in ("", "a,,b", "a,a"):
        finished = command(capsys, "run", result.bundle, photo, "--labels", bad)
        assert (finished.status, "--labels" in finished.err) == (2, True)


def test_siglip_pads_to_its_length_and_scores_each_label_alone(tmp_path):
    folder = save_towers(tmp_path / "model", "Siglip")
    result = onnxpress.build(folder, tmp_path / "out", task=TASK, precision="fp32", labels="cat,the dog", samples=2)
    assert result.passed
    assert {port.name: port.shape for port in onnxpress.inspect(result.bundle).inputs} == {
        "input_ids": ("batch_size", 40),
        "pixel_values": ("image_batch_size", 3, 32, 32),
    }
    assert scores(onnxpress.run(result.bundle, PHOTOS[0])[0]) == expected_scores(folder, PHOTOS[0], ["cat", "the dog"])
    assert onnxpress.verify(folder, result.bundle, samples=2).passed


def test_numbers_are_no_candidates_and_calibration_sees_none_that_judge(tmp_path):
    source = open_source(SourceOptions(str(save_towers(tmp_path, "CLIP")), task=TASK))
    data = [{"image": photo, "label": index % 2} for index, photo in enumerate(PHOTOS)]
    chosen = choose_samples(source.processor, source.inputs, data, None, None)
    source = _with_candidates_from_data(source, chosen)
    judged = source.processor.labels
    assert (judged, "are not 2 to" in source.notes[0]) == (built_in_candidates(Kind.IMAGE, "default"), True)
    split = split_samples(source.processor, source.inputs, chosen)
    seen = {label for sample in split.calibration for label in sample.candidates}
    assert len(seen) > 50
    assert seen.isdisjoint(judged)
    assert not any(sample.candidates for sample in (*split.test, *split.references))
    with pytest.raises(onnxpress.OnnxpressError, match="they are numbers"):
        source.processor.task.scorer.tally(source.processor.answers(source.run, split.test[:1]), source.processor)
