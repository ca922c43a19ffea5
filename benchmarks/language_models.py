"""Race a language model's bundle against ONNX Runtime's own quantizers, on one thread.

    python -m benchmarks.language_models MODEL BUNDLE --data FILE --work FOLDER

A ranker's bundle needs fp32 and int8, and a generator's fp32 and int4.
"""

import argparse
import contextlib
import functools
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from transformers.exporters import OnnxConfig, OnnxExporter

from onnxpress.errors import quiet
from onnxpress.evaluation.fidelity import Reference
from onnxpress.evaluation.sampling import choose_samples, with_continuations
from onnxpress.evaluation.timing import take_turns, time_generating, timed
from onnxpress.export.checkpoints.prompts import find_scoring
from onnxpress.export.opening import open_source
from onnxpress.export.source import SourceOptions
from onnxpress.export.tracing.runner import use_threads
from onnxpress.pipeline.loaded_models import like_bundle
from onnxpress.runtime.bundle import open_bundle
from onnxpress.runtime.generation.decoder import open_decoder
from onnxpress.runtime.session import Session

BATCH, PROMPT_TOKENS, NEW_TOKENS = 32, 32, 48
one_thread = functools.partial(Session, threads=1)


def full_logits_peer(model, example, work):
    """Transformers' exporter with its CPU fusions, then `quantize_dynamic`."""
    wide, narrow = work / "full-logits.onnx", work / "full-logits-int8.onnx"
    if not narrow.exists():
        with quiet(), contextlib.redirect_stdout(sys.stderr):
            module = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, use_cache=False)
            inputs = {name: torch.from_numpy(example[name]) for name in ("input_ids", "attention_mask")}
            graph = OnnxExporter().export(module, inputs, config=OnnxConfig(dynamic=True, ort_fusions="cpu")).program
            for weight in graph.graph.initializers.values():
                weight.type = weight.shape = None
            onnx.save(ir.to_proto(graph), wide)
            quantize_dynamic(wide, narrow)
    return narrow


def race_ranking(request, source, bundle, samples, work, rounds):
    processor, encoder = source.processor, source.processor.tokenizer
    token_ids = find_scoring(request, transformers.AutoTokenizer.from_pretrained(request.model)).token_ids
    rows = [encoder.tokenize(sample.text, sample.text_pair) for sample in samples]
    peer_path = full_logits_peer(request.model, encoder.pad(rows[:3]), work)
    full_logits = one_thread(peer_path)

    def peer(feed):
        last = (feed["attention_mask"] * np.arange(feed["attention_mask"].shape[1])).argmax(1)
        logits = full_logits(feed)["logits"][np.arange(len(last)), last][:, token_ids]
        return {"logits": logits[:, :1] - logits[:, 1:].sum(1, keepdims=True)}

    fp32, right = one_thread(bundle.model_path("fp32")), encoder.pad(rows[:8])
    shifts = (right["attention_mask"] == 0).sum(1)
    left = {name: np.stack(list(map(np.roll, array, shifts))) for name, array in right.items()}
    expected = source.run(right)["logits"]
    for side, feed in (("right", right), ("left", left)):
        print(f"fp32, {side} padding: at most {np.abs(fp32(feed)['logits'] - expected).max():.1e} from PyTorch")

    # The fp32 file stands in for PyTorch from here on, being as right and faster.
    judge, ours = Reference.of(fp32, processor, samples), bundle.model_path("int8")
    contestants = {"quantize_dynamic": (peer, peer_path), "onnxpress int8": (one_thread(ours), ours)}
    batch = encoder.pad(rows[:BATCH])
    timers = [functools.partial(timed, functools.partial(run, batch)) for run, _ in contestants.values()]
    for (name, (run, path)), times in zip(contestants.items(), take_turns(timers, 0, rounds), strict=True):
        count = 2 * BATCH if run is peer else len(samples)  # the peer is slow, and nowhere near
        own = Reference(processor, samples[:count], judge.expected[:count])
        print(
            f"{name}: {path.stat().st_size / 1e6:.0f} MB, {1e3 * min(times) / BATCH:.0f} ms a pair in a batch of "
            f"{BATCH}, rank correlation {own.fidelity(own.answers(run), 0).agreement:.4f} on {count} pairs"
        )


def four_bit_peer(fp32, operators, path):
    """`MatMulNBitsQuantizer` on our own fp32 graph, so that only the quantizers differ."""
    if not path.exists():
        model = ir.load(fp32)
        for node in [node for node in model.graph if node.op_type == "Transpose" and node.inputs[0].const_value]:
            # It passes over a weight behind a Transpose, as a tied table is.
            weight = ir.val(
                node.outputs[0].name + ".own", const_value=ir.tensor(node.inputs[0].const_value.numpy().T.copy())
            )
            model.graph.register_initializer(weight)
            node.outputs[0].replace_all_uses_with(weight)
            model.graph.remove(node, safe=True)
        with quiet():
            quantizer = MatMulNBitsQuantizer(
                ir.to_proto(model), block_size=32, is_symmetric=True, accuracy_level=4, op_types_to_quantize=operators
            )
            quantizer.process()
        onnx.save(quantizer.model.model, path)
    return path


def race_generation(source, bundle, samples, work, rounds):
    processor, fp32 = source.processor, bundle.model_path("fp32")
    paths = {
        "MatMulNBitsQuantizer": four_bit_peer(fp32, ("MatMul",), work / "products-int4.onnx"),
        "the same, and its table": four_bit_peer(fp32, ("MatMul", "Gather"), work / "all-int4.onnx"),
        "onnxpress int4": bundle.model_path("int4"),
    }
    judge = Reference.of(source.run, processor, with_continuations(processor, source.run, samples))
    runs = [open_decoder(path, one_thread) for path in paths.values()]
    ids = np.random.default_rng(0).integers(100, 1000, (1, PROMPT_TOKENS))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    times = take_turns([functools.partial(time_generating, run, feed, NEW_TOKENS) for run in runs], 0, rounds)
    for (name, path), run, own in zip(paths.items(), runs, times, strict=True):
        fidelity, (first, each) = judge.fidelity(judge.answers(run), 0), np.min(own, axis=0)
        print(
            f"{name}: {path.stat().st_size / 1e6:.0f} MB, KL {fidelity.divergence:.3f}, "
            f"top-1 {fidelity.agreement:.3f}, first token {1e3 * first:.0f} ms, {1 / each:.1f} tokens a second"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="samples that the bundle was not built with")
    parser.add_argument("--work", type=Path, required=True, help="where the peers' files are kept")
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    use_threads(1)
    bundle = open_bundle(options.bundle)
    request = like_bundle(SourceOptions(options.model), bundle)
    source = open_source(request)
    samples = choose_samples(source.processor, source.inputs, options.data, None, 100_000).samples[: options.samples]
    if source.processor.generates:
        race_generation(source, bundle, samples, options.work, options.rounds)
    else:
        race_ranking(request, source, bundle, samples, options.work, options.rounds)


if __name__ == "__main__":
    main()
