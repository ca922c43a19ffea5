"""Programs for the fused engine, and what each operation means, written in NumPy and float64."""

import base64
import ctypes
import math
import mmap
import sys

import numpy as np

from onnxpress.compression.fusing.tensors import inline
from onnxpress.runtime.fused import memory
from onnxpress.runtime.fused import program as p
from onnxpress.runtime.fused.running import RunningProgram
from onnxpress.runtime.fused.weights import Weights

FORMULAS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "Tanh": np.tanh,
}


class Sketch:
    """A program under construction, on packed tokens, with the arrays for one call."""

    def __init__(self, lengths, seed=0):
        self.random, self.lengths, self.operations = np.random.default_rng(seed), list(lengths), []
        self.values = {"kept": np.arange(max(lengths)) < np.array(lengths)[:, None]}

    def add(self, operation):
        self.operations.append(operation)
        return len(self.operations) - 1

    def floats(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def input(self, width, rows_each=0, scale=1):
        name = f"x{len(self.operations)}"
        self.values[name] = self.floats(rows_each * len(self.lengths) or sum(self.lengths), width) * np.float32(scale)
        return self.add(p.Input(name, width, rows_each, False, False))

    def constant(self, width):
        return self.add(p.Constant(inline(self.floats(width))))

    def apply(self, operator, *inputs):
        return self.add(p.Elementwise(operator, inputs))

    def linear(self, x, depth, width, is_integer=True, is_transposed=False):
        codes = self.random.integers(-64, 65, (width, depth) if is_transposed else (depth, width), np.int8)
        scales = np.abs(self.floats(width)) / np.float32(37 * depth**0.5)
        return self.add(p.Linear(x, inline(codes), inline(scales), is_transposed, is_integer))

    def layer(self, x, width, heads, inner):
        """As in BERT."""
        merged = self.apply("Add", self.linear(x, width, 3 * width), self.constant(3 * width))
        parts = [self.add(p.Slice(merged, part * width, width)) for part in range(3)]
        mixed = self.linear(self.add(p.Attention(*parts, heads, heads, (width / heads) ** -0.5, "", ())), width, width)
        x = self.add(p.Norm(self.apply("Add", mixed, x), width, 1e-5, True))
        hidden = self.apply("Gelu", self.apply("Add", self.linear(x, width, inner), self.constant(inner)))
        return self.add(p.Norm(self.apply("Add", self.linear(hidden, inner, width), x), width, 1e-5, True))

    def program(self):
        width = self.expected().shape[1]
        output = p.Output("y", len(self.operations) - 1, (p.REST, width), False)
        return p.Program(p.Tokens("kept", True, "", "", ""), tuple(self.operations), (output,))

    def run(self, instructions, threads=1):
        return RunningProgram(self.program(), Weights({}), instructions, threads)(self.values)["y"]

    def expected(self):
        done = []
        for operation in self.operations:
            done.append(self._meaning(operation, done))
        return done[-1]

    def _meaning(self, op, done):
        starts = np.cumsum([0, *self.lengths])
        match op:
            case p.Input():
                return self.values[op.name].astype(float)
            case p.Constant():
                return numbers(op.values)
            case p.Elementwise():
                return FORMULAS[op.operator](*(done[number] for number in op.inputs))
            case p.Attention():
                each = (
                    len(done[op.query]) // len(self.lengths)
                    if self.operations[op.query].__dict__.get("rows_each")
                    else 0
                )
                return np.concatenate(
                    [self._attention(op, done, row, starts, each) for row in range(len(self.lengths))]
                )
        x = done[op.x]
        match op:
            case p.Slice():
                return x[:, op.start : op.start + op.width]
            case p.Linear():
                weights = numbers(op.weights)
                if weights.ndim == 3:
                    weights = ((weights - 128) * numbers(op.scales)[..., None]).reshape(len(weights), -1)
                    return x @ weights[:, : x.shape[1]].T
                weights = (weights.T if op.is_transposed else weights) * (numbers(op.scales) if op.scales else 1)
                return (x.reshape(-1, len(weights)) @ weights).reshape(len(x), -1)
            case p.Norm():
                parts = x.reshape(-1, op.size)
                parts = parts - parts.mean(1, keepdims=True) * op.is_centred
                return (parts / np.sqrt((parts**2).mean(1, keepdims=True) + op.epsilon)).reshape(x.shape)
            case p.Rotary():
                cos, sin = done[op.cos][:, None], done[op.sin][:, None]
                first, second = np.split(x.reshape(len(x), -1, 2 * cos.shape[-1]), 2, -1)
                return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1).reshape(x.shape)
            case p.Pick():
                return x[self.values[op.name].reshape(-1)]

    def _attention(self, op, done, row, starts, each):
        own = slice(*starts[row : row + 2])
        query = done[op.query][slice(row * each, (row + 1) * each) if each else own]
        query = query.reshape(len(query), op.heads, -1).swapaxes(0, 1)
        key, value = (
            done[part][own]
            .reshape(self.lengths[row], op.key_heads, -1)
            .swapaxes(0, 1)
            .repeat(op.heads // op.key_heads, 0)
            for part in (op.key, op.value)
        )
        scores = query @ key.swapaxes(1, 2) * op.scale
        if op.bias:
            scores += self.values[op.bias][row % len(self.values[op.bias]), :, : scores.shape[1], : scores.shape[2]]
        if op.reach:
            ahead = np.arange(scores.shape[2]) - np.arange(scores.shape[1])[:, None]
            scores = np.where((-op.reach[0] <= ahead) & (ahead <= op.reach[1]), scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return (weights / weights.sum(-1, keepdims=True) @ value).swapaxes(0, 1).reshape(query.shape[1], -1)


def numbers(tensor):
    return np.frombuffer(base64.b64decode(tensor.base64), tensor.dtype).reshape(tensor.shape).astype(float)


def guarded(at_the_end):
    """An allocator whose memory touches a page that ends the process if it is read or written."""

    def allocate(size):
        padded = -(-size // memory.LINE_BYTES) * memory.LINE_BYTES
        pages = -(-padded // mmap.PAGESIZE) * mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
        for guard in (0, pages + mmap.PAGESIZE) if sys.platform != "win32" else ():
            assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.address(whole) + guard), mmap.PAGESIZE, 0)
        start = mmap.PAGESIZE + (pages - padded) * at_the_end
        return whole[start : start + size]

    return allocate
