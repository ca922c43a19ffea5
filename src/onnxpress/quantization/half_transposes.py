"""Keep ONNX Runtime from fusing an fp16 Transpose of the batch axis into a MatMul.

On a CPU it widens the MatMul to fp32, swaps the Transpose with the new Cast, and fuses the two. If the Transpose moves
the first axis, as the one after a batch-first LSTM does, version 1.32 then dies while it loads the file.
"""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.graph.edit import MICROSOFT, Builder, attribute, kind, made_by, operands
from onnxpress.graph.operators import ELEMENTWISE

# The runtime removes these, or moves a Transpose across them, before it fuses.
_SEEN_THROUGH = (*ELEMENTWISE, "Dropout", "Transpose")


def shield_transposes(model: ir.Model) -> None:
    """Put a copy between each such Transpose and its MatMul. The caller sorts the graph afterwards."""
    build = Builder(model)
    for node in list(model.graph.all_nodes()):
        for index, value in enumerate(operands(node)) if kind(node) in ("MatMul", f"{MICROSOFT}.FusedMatMul") else ():
            is_float = value.dtype in (None, ir.DataType.FLOAT16, ir.DataType.FLOAT)
            if is_float and not made_by(value, "Sum") and _follows_batch_transpose(value):
                copy = build.within(node.graph).op("Sum", value)  # the runtime would remove an Identity
                copy.type = value.type
                node.replace_input_with(index, copy)


def _follows_batch_transpose(value: ir.Value) -> bool:
    while node := made_by(value, *_SEEN_THROUGH):
        order = list(attribute(node, "perm", ()))
        if len(order) > 2 and order[0] != 0 and node.outputs[0].dtype == ir.DataType.FLOAT16:
            return True
        changing = {source for source in operands(node) if source.const_value is None}
        if len(changing) != 1:
            return False
        (value,) = changing
    return False
