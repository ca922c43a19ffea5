import onnx
import pytest
from tiny_models import command

import onnxpress

BLOCKS = "com.microsoft.MatMulNBits<K=32, N=4, block_size=32"


def save(folder, body="y = Relu(x)", ir_version=8, opset=17):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "com.microsoft": 1, "mine": 1]>'
    inputs = "float[2,32] x, uint8[4,1,16] w, int8[1,1,1,1] k, float[4] s, float16[4] h, bool c"
    graph = f"g ({inputs}) => (float[2,4] y) {{ {body} }}"
    onnx.save(onnx.parser.parse_model(header + graph), folder / "m.onnx")
    return folder / "m.onnx"


@pytest.mark.parametrize(
    ("model", "version", "reason"),
    [
        ({"ir_version": 10}, "1.18", "IR version 10"),
        ({"ir_version": 12, "opset": 21}, "1.24", "IR version 12"),
        ({"ir_version": 10, "opset": 23}, "1.23", "opset 23"),
        ({"body": f"y = {BLOCKS}, bits=4>(x, w, s)"}, "1.17", "com.microsoft.MatMulNBits"),
        ({"body": f"y = {BLOCKS}, bits=4>(x, w, s, , , s)"}, "1.19", "com.microsoft.MatMulNBits with 6 inputs"),
        ({"body": f"y = {BLOCKS}, bits=8, accuracy_level=4>(x, w, s)"}, "1.22", "at 8 bits"),
        ({"body": f"y = {BLOCKS}, bits=8>(x, w, s)"}, "1.23", "at 8 bits in float"),
        ({"body": "y = com.microsoft.GatherBlockQuantized<bits=4>(w, x, s)"}, "1.23", "with bits"),
        ({"body": f"y = {BLOCKS}, bits=4, accuracy_level=4>(x, w, h)"}, "1.23", "in fp16 at accuracy level 4"),
        ({"body": "y = ConvInteger(w, k)"}, "1.24", "ConvInteger on int8"),
        ({"body": "y = DequantizeLinear<block_size=16>(w, s)", "opset": 21}, "1.19", "in blocks"),
        ({"body": "y = LpNormalization(x)", "opset": 22}, "1.25", "LpNormalization"),
        (
            {
                "body": "y = If(c) <then_branch = a () => (p) { p = ConvInteger(w, k) }, "
                "else_branch = b () => (q) { q = Relu(x) }>"
            },
            "1.24",
            "ConvInteger on int8",
        ),
    ],
)
def test_the_newest_need_decides(tmp_path, model, version, reason):
    need = onnxpress.inspect(save(tmp_path, **model)).oldest_runtime
    assert (need.version, len(need.reasons), need.unknown) == (version, 1, ())
    assert need.reasons[0].endswith(reason)


@pytest.mark.parametrize("body", ["y = ConvInteger(w, w)", "y = LpNormalization(x)", "y = com.microsoft.Gelu(x)"])
def test_old_forms_need_nothing_new(tmp_path, capsys, body):
    assert "1.16, the oldest that onnxpress knows" in command(capsys, "inspect", save(tmp_path, body)).out


def test_what_no_release_has_is_said(tmp_path, capsys):
    shown = command(capsys, "inspect", save(tmp_path, "y = mine.Magic(x)", ir_version=10, opset=99)).out
    assert "at least 1.18, for IR version 10" in shown
    assert "No release that onnxpress knows has opset 99, the operator mine.Magic" in shown
