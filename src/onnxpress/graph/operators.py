"""Families of operators, and those of our own that stand in a graph between rewriting and lowering."""

from __future__ import annotations

from onnxpress.graph.edit import MICROSOFT

ATTENTION = "onnxpress.Attention"  # see rewrites/attention_node.py
CACHED_ATTENTION = "onnxpress.CachedAttention"
ROTARY = "onnxpress.Rotary"  # inputs: x [batch, length, heads * size]; cos, sin [batch or 1, length, size / 2]
GELU = "onnxpress.Gelu"  # attribute `tanh`: 1 for the tanh form
RMS_NORM = "onnxpress.RMSNorm"  # inputs: x, gain; attribute `epsilon`

# Each output element comes from the elements at the same place in the broadcast inputs.
ELEMENTWISE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Sum", "Min", "Max", "Mod", "Where", "Clip", "PRelu", "Cast", "Identity"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor", "Not", "IsNaN", "IsInf"}
    | {"Abs", "Neg", "Sign", "Sqrt", "Reciprocal", "Exp", "Log", "Sin", "Cos", "Erf", "Floor", "Ceil", "Round"}
    | {"Relu", "LeakyRelu", "Elu", "Selu", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish", "Softplus", "Mish"}
    | {"Gelu", GELU, *(f"{MICROSOFT}.{name}" for name in ("Gelu", "BiasGelu", "FastGelu", "QuickGelu"))}
)
# Each works along the axes from its `axis` attribute (-1 by default) on, and keeps the shape.
LAST_AXIS_NORMS = frozenset(
    {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", RMS_NORM}
    | {"Softmax", "LogSoftmax", "LpNormalization"}
)
REDUCTIONS = frozenset(
    {"ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare"}
)
# The same elements in the same order, under another shape.
RESHAPES = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten"})
