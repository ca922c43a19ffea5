"""Our reader and writer against the `onnx` package, and against files that are wrong."""

import io
import os
import random

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnx_files import PRECISIONS, noise, parse, product, quick, save

import onnxpress
from onnxpress import OnnxpressError
from onnxpress.graph import normalize as normalizing
from onnxpress.graph import reading, stored, wire
from onnxpress.graph.normalize import finish, normalize
from onnxpress.graph.reading import read_model
from onnxpress.graph.writing import draft, write

DTYPES = [
    *map(np.dtype, ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "c8", "?")),
    *map(np.dtype, (ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn)),
]
PLACES = ("initializer", "constant", "branch", "function", "function default")
ENCODINGS = ("raw", "typed", "external", "no length", "no offset")


def tensor_of(array, encoding, folder):
    tensor = numpy_helper.from_array(array, "w")
    if encoding == "typed":
        return helper.make_tensor("w", tensor.data_type, array.shape, array)
    if encoding != "raw":
        lead = b"" if encoding == "no offset" else b"odd"
        (folder / "values").write_bytes(lead + tensor.raw_data + b"more")
        place = {"location": "values", "offset": len(lead), "length": len(tensor.raw_data)}
        for key in place.keys() - {encoding.removeprefix("no ")}:
            tensor.external_data.add(key=key, value=str(place[key]))
        tensor.ClearField("raw_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
    return tensor


def holding(tensor, place):
    constant = helper.make_node("Constant", [], ["w"], value=tensor)
    if place.startswith("function"):
        model = parse(
            "g () => (int64[?] y) { y = mine.F() }"
            '<domain: "mine", opset_import: ["": 21]> F () => (r) { r = Shape(w) }',
            21,
            10,
            ["mine"],
        )
        if place == "function default":
            model.functions[0].attribute_proto.append(helper.make_attribute("held", tensor))
            constant = helper.make_node("Constant", [], ["w"])
            constant.attribute.add(name="value", ref_attr_name="held", type=onnx.AttributeProto.TENSOR)
        model.functions[0].node.insert(0, constant)
    elif place == "branch":
        model = parse(
            """g (bool c) => (int64[?] y) { y = If(c) <then_branch = a () => (int64[?] r) { r = Shape(w) },
                                                      else_branch = b () => (int64[?] s) { s = Shape(c) }> }""",
            21,
            10,
        )
        model.graph.node[0].attribute[0].g.initializer.append(tensor)
    else:
        model = parse("g () => (int64[?] y) { y = Shape(w) }", 21, 10)
        if place == "constant":
            model.graph.node.insert(0, constant)
        else:
            model.graph.initializer.append(tensor)
    return model


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("place", PLACES)
@settings(quick, max_examples=20)
@given(
    dtype=st.sampled_from(DTYPES),
    shape=st.sampled_from([(), (0, 3), (7,), (4095,), (4096,), (1, 8193), (129, 67), (3, 55, 51)]),
    external=st.booleans(),
)
def test_a_tensor_comes_through_unchanged(tmp_path_factory, place, encoding, dtype, shape, external):
    folder = tmp_path_factory.getbasetemp() / "round trip"
    folder.mkdir(exist_ok=True)
    for file in folder.iterdir():
        file.unlink()
    array = np.asarray(noise(*shape, scale=60))
    array = (array.astype(np.int64) if "int" in dtype.name else array).astype(dtype)
    (folder / "in.onnx").write_bytes(holding(tensor_of(array, encoding, folder), place).SerializeToString())

    model = read_model(folder / "in.onnx").model
    normalize(model)
    (value,) = model.graph.initializers.values()
    finish(model)
    written = draft(model, folder / "out.onnx", external)
    write(written, threads=1)

    (tensor,) = onnx.load(folder / "out.onnx").graph.initializer
    expected = numpy_helper.from_array(array)
    for found in (value.const_value.numpy(), numpy_helper.to_array(tensor)):
        assert numpy_helper.from_array(found) == expected
    assert written.size == sum(file.stat().st_size for file in written.files)


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1"])
def test_large_values_stay_in_the_file(tmp_path, dtype, typed):
    content = holding(tensor_of(noise(90, 90, dtype=dtype), "typed" if typed else "raw", tmp_path), "branch")
    content = content.SerializeToString()
    outline = wire.scan(io.BytesIO(content), len(content))
    assert len(outline.model) < 500
    assert len(outline.payloads) == 1


@quick
@given(st.integers(0, 70), st.integers(0, 70), st.integers(0, 90), st.integers(0, 90))
def test_any_tile_of_a_typed_field_can_be_read(tmp_path_factory, top, bottom, left, right):
    array, path = noise(70, 90, dtype="f2"), tmp_path_factory.getbasetemp() / "typed.onnx"
    save(holding(tensor_of(array, "typed", None), "initializer"), path)
    tile = slice(*sorted([top, bottom])), slice(*sorted([left, right]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored, "VARINT_BLOCK_BYTES", 101)
        tensor = read_model(path).model.graph.initializers["w"].const_value
    np.testing.assert_array_equal(tensor.read(*tile), array[tile], strict=True)


def nested(depth, weight):
    graph = product(weight).graph
    for _ in range(depth):
        graph = helper.make_graph([helper.make_node("Nest", [], ["y"], body=graph)], "g", [], graph.output)
    return helper.make_model(graph)


@pytest.mark.parametrize("side", [2, 64], ids=["small weight", "large weight"])
def test_nesting_has_a_limit(tmp_path, side):
    assert read_model(save(nested(wire.MAX_SUBGRAPH_DEPTH, noise(side, side)), tmp_path / "m.onnx")).size
    with pytest.raises(OnnxpressError, match="nest more than"):
        read_model(save(nested(wire.MAX_SUBGRAPH_DEPTH + 1, noise(side, side)), tmp_path / "m.onnx"))


@pytest.mark.parametrize(("module", "limit"), [(wire, "MAX_GRAPH_BYTES"), (wire, "MAX_FIELDS"), (reading, "MAX_NODES")])
def test_size_has_limits(tmp_path, monkeypatch, module, limit):
    chain = " ".join(f"v{step + 1} = Neg(v{step})" for step in range(400))
    path = save(parse(f"g (float v0) => (float v400) {{ {chain} }}"), tmp_path / "m.onnx")
    monkeypatch.setattr(module, limit, 300)
    with pytest.raises(OnnxpressError, match="past a limit"):
        read_model(path)


@pytest.mark.parametrize("last", ["mine.F0(a)", "Neg(a)"], ids=["endless", "exponential"])
def test_functions_may_not_expand_without_bound(tmp_path, last):
    header = '<domain: "mine", opset_import: ["": 17, "mine": 1]>'
    count = normalizing.MAX_NODES.bit_length()
    text = "g (float x) => (float y) { y = mine.F0(x) }"
    text += "".join(f"{header} F{n} (a) => (r) {{ b = mine.F{n + 1}(a) r = mine.F{n + 1}(b) }}" for n in range(count))
    model = parse(f"{text} {header} F{count} (a) => (r) {{ r = {last} }}", domains=["mine"])
    with pytest.raises(OnnxpressError, match="past a limit"):
        normalize(read_model(save(model, tmp_path / "m.onnx")).model)


@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(x, nowhere)",
        'y = MatMul("", w)',
        "y = Gather(w)",
        "y = Cast(w)",
        "y = Cast<to=999>(w)",
        'y = Gemm<alpha="half">(x, w)',
        "y = If(x)",
        "h = MatMul(y, w) y = Neg(h)",
    ],
)
def test_an_invalid_graph_is_refused(tmp_path, body):
    path = save(parse(f"g (float[N,64] x) => (float[N,64] y) {{ {body} }}", w=noise(64, 64)), tmp_path / "m.onnx")
    with pytest.raises(OnnxpressError, match="not valid ONNX"):
        onnxpress.quantize(path, tmp_path / "out.onnx")


@pytest.mark.parametrize("fault", ["untyped attribute", "too many axes", "name that is not text", "short values"])
def test_a_message_that_onnx_forbids_is_refused(tmp_path, fault):
    model = parse("g (float[1] x) => (float[1] y) { y = Add(x, bias) }", bias=noise(1))
    if fault == "untyped attribute":
        model.graph.node[0].attribute.add(name="mode")
    model.graph.initializer[0].dims.extend({"too many axes": [1] * 99, "short values": [2]}.get(fault, []))
    content = model.SerializeToString()
    (tmp_path / "m.onnx").write_bytes(content.replace(b"Add", b"A\xffd") if "text" in fault else content)
    with pytest.raises(OnnxpressError, match=r"damaged|past a limit"):
        read_model(tmp_path / "m.onnx")


def test_a_file_that_shrinks_after_it_was_opened_is_noticed(tmp_path):
    model = read_model(save(product(noise(64, 64)), tmp_path / "m.onnx", "data")).model
    os.truncate(tmp_path / "data", 10)
    with pytest.raises(OnnxpressError, match="cut short"):
        write(draft(model, tmp_path / "out.onnx"))


def test_a_damaged_file_gives_a_result_or_a_refusal(tmp_path):
    text = """g (int64[N] i) => (float[N,32] y) {
        e = Gather(w, i) t = Transpose<perm=[1,0]>(w) h = Gemm<alpha=2.0>(e, t) c = Cast<to=1>(h) y = Softmax(c) }"""
    whole = parse(text, 12, w=noise(32, 32)).SerializeToString()
    places, chance, refused = [*range(200), *range(len(whole) - 70, len(whole))], random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[chance.choice(places)] = chance.choice([chance.randrange(24), chance.randrange(256)])
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            onnxpress.quantize(
                tmp_path / "m.onnx", tmp_path / "o.onnx", precision=chance.choice(PRECISIONS), dry_run=True
            )
        except OnnxpressError:
            refused += 1
    assert 100 < refused < 300
