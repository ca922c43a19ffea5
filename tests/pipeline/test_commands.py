"""The commands around `build`, on one calibrated bundle."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from released_bundles import KEPT
from tiny_models import command, save_bert

import onnxpress
from onnxpress.cli.options import parse_lines

SECRET = "zq9secret"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("built")
    folder = save_bert(root / "model", "BertForSequenceClassification")
    rows = [f"{SECRET} {'the good film ' * (index % 7)}{index};{['no', 'YES'][index % 2]}" for index in range(39)]
    (root / "reviews.csv").write_text("\r\n".join(["Review;Label", *rows, f"{'long ' * 80};no"]), encoding="utf-16")
    result = onnxpress.build(
        folder,
        root / "out",
        precision="fp32,int8,int4-fp16",
        labels=["no", "yes"],
        data=root / "reviews.csv",
        min_agreement=0.5,
    )
    return root, result


def test_the_users_samples_are_split_counted_and_scored(built):
    _, result = built
    assert (result.samples.origin, result.samples.tuned_on, result.samples.judged_on, result.samples.truncated) == (
        "reviews.csv",
        20,
        20,
        1,
    )
    score = result.files[0].fidelity.score
    assert (score.measure, score.samples, score.before, score.change_interval) == ("accuracy", 20, score.after, (0, 0))


def test_no_file_quotes_the_users_samples_or_paths(built):
    root, result = built
    for needle in (SECRET, str(root)):
        holders = [
            path.name for path in result.bundle.rglob("*") if path.is_file() and needle.encode() in path.read_bytes()
        ]
        assert holders == []


def test_a_plan_replays_to_the_same_bytes(built, tmp_path):
    root, result = built
    again = onnxpress.build(root / "model", tmp_path / "again", plan=result.bundle, data=root / "reviews.csv")
    assert again.passed
    assert [file.path for file in again.files] == [file.path for file in result.files]
    for file in result.files:
        assert (again.bundle / file.path).read_bytes() == (result.bundle / file.path).read_bytes()


def test_run_and_verify_import_no_torch(built):
    script = (
        "import sys, onnxpress; bundle = sys.argv[1];"
        "assert onnxpress.run(bundle, 'good')[0].labels and onnxpress.verify(bundle).passed;"
        "onnxpress.quantize(bundle + '/onnx/model.onnx', bundle + '.onnx');"
        "print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script, built[1].bundle], capture_output=True, text=True, check=True)
    assert done.stdout == "[]\n"


def test_help_imports_nothing_heavy():
    script = "import sys, onnxpress.cli; print(sorted({'numpy', 'onnx', 'rich', 'PIL'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_run_prints_text_and_json(built, capsys):
    bundle = built[1].bundle
    assert "[bold]good" in command(capsys, "run", bundle, "[bold]good").out
    (prediction,) = json.loads(
        command(capsys, "run", bundle, "good", "--json", "--threads", "1", "--provider", "cpu").out
    )
    assert {label["label"] for label in prediction["labels"]} == {"no", "yes"}
    assert "only fp32, int8" in command(capsys, "run", bundle, "good", "--precision", "fp16").err
    assert "no provider 'abacus'" in command(capsys, "run", bundle, "good", "--provider", "abacus").err


def test_an_answer_is_the_same_alone_in_a_batch_and_across_threads(built):
    model, texts = onnxpress.load(built[1].bundle), [f"{'bad ' * count}film" for count in range(12)]
    with ThreadPoolExecutor(4) as pool:
        alone = [predictions[0].labels[0].score for predictions in pool.map(model, texts)]
    assert [prediction.labels[0].score for prediction in model(iter(texts))] == pytest.approx(alone, abs=1e-6)
    assert model([]) == []


@pytest.mark.parametrize("name", ["onnx/model_quantized.onnx", "tokenizer.json", "reference/arrays.npz"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_verify_names_a_damaged_file(built, tmp_path, capsys, name, damage):
    copy = shutil.copytree(built[1].bundle, tmp_path / "copy")
    damage(copy / name)
    done = command(capsys, "verify", copy)
    assert done.status == 1
    assert f"FAILED  {name}" in done.out


def test_verify_scores_a_bundle_on_labelled_data(built, capsys):
    root, result = built
    done = command(capsys, "verify", result.bundle, "--data", root / "reviews.csv", "--min-agreement", "0.5")
    assert done.status == 0
    compared = [own for file in result.files if file.precision != "fp32" for own in file.in_each_engine]
    assert done.out.count("accuracy") == len(compared) >= 2


def test_verify_holds_any_model_to_any_other(built, tmp_path):
    root, result = built
    same = onnxpress.verify(root / "model", result.bundle / "onnx/model.onnx", samples=8, min_agreement=1)
    assert same.passed
    assert same.comparisons[0].fidelity.db > 90
    other = onnxpress.verify(
        save_bert(tmp_path / "other", "BertForSequenceClassification", num_labels=3), result.bundle, samples=8
    )
    assert not other.passed


def test_bench_times_every_file_at_every_shape_that_it_takes(built, capsys):
    done = command(
        capsys,
        "bench",
        built[1].bundle,
        "--batch-sizes",
        "2",
        "--lengths",
        "5,500",
        "--seconds",
        "0",
        "--ragged",
        "--json",
    )
    result = json.loads(done.out)
    assert [(timing["length"], timing["size"]) for timing in result["timings"]] == [
        (5, file.size) for file in built[1].files
    ]
    assert result["timings"][0]["speedup"] == 1
    assert "Skipped 2 x 500" in result["notes"][0]


@pytest.mark.parametrize(("name", "generates"), [("classifier", False), ("generator", True)])
def test_bench_prints_a_row_for_each_shape_and_token_rates_for_a_generator(capsys, name, generates):
    shapes = ["--batch-sizes", "1,2", "--lengths", 4, "--new-tokens", 2, "--seconds", 0]
    heading, *rows = command(capsys, "bench", KEPT / "format-2" / name, *shapes).out.splitlines()
    assert "speed-up" in heading and ("tokens/s" in heading) == generates
    assert {shape for row in rows for shape in ("1 x 4", "2 x 4") if shape in row} == {"1 x 4", "2 x 4"}


def test_inspect_accounts_for_every_byte(built, capsys):
    result = onnxpress.inspect(built[1].bundle)
    assert sum(result.bytes_by_type.values()) == result.size == built[1].files[1].size
    assert (result.ir_version, result.opsets["ai.onnx"]) == (10, 21)
    assert "[batch_size, sequence_length]" in command(capsys, "inspect", built[1].bundle).out


def test_a_bundles_own_fp32_file_can_be_built_again(built, tmp_path, capsys):
    done = command(
        capsys,
        "build",
        built[1].bundle / "onnx/model.onnx",
        "-o",
        tmp_path / "out",
        "--samples",
        "16",
        "--min-agreement",
        "0.5",
    )
    assert done.status == 0
    assert "text-classification" in done.out
    assert "Samples: built-in" in done.out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_standard_input_gives_one_input_for_each_line(encoding):
    assert parse_lines("a\u2028é\r\n\nlast".encode(encoding)) == ["a\u2028é", "", "last"]
    with pytest.raises(onnxpress.OnnxpressError, match="UTF-8"):
        parse_lines("é".encode("cp1252"))
