"""The table of supported CPU instruction sets. Every kernel is written once, in terms of one row of this table."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class InstructionSet:
    name: str
    features: tuple[str, ...]  # as LLVM calls them
    lanes: int  # 32-bit numbers in a vector
    # The accumulator tile's shape, chosen so that the tile and its operands fill the vector registers.
    tile_rows: int
    tile_vectors: int
    # Lines of LLVM IR that make the value {out}. The first two add to {sums} the products of {a} and {b} in each lane.
    dot_bytes: str  # of four activations by four signed weights
    dot_shorts: str  # of two pairs of int16
    nearest: str  # rounds the floats {a} to int32
    pause: str = "call void @llvm.x86.sse2.pause()"  # tells the processor that a loop only waits
    lowest_byte: int = 0  # the lowest quantized activation: -128 if the dot product takes signed activations
    is_timed: bool = True  # whether its speed was measured; if not, it runs only with --engine fused
    # If set, the int8 tile uses this in place of `dot_bytes`. It adds neighbouring products of {a} and {b} in 16 bits.
    dot_pairs: str = ""
    processors: tuple[str, ...] = ()  # if any, the row is the default only on these, as LLVM calls them

    @property
    def panel(self) -> int:
        """The width of a tile, and of a panel of packed weights, in columns."""
        return self.lanes * self.tile_vectors


_AVX2 = ("avx2", "fma", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_NEAREST_OF_8 = "{out} = call <8 x i32> @llvm.x86.avx.cvt.ps2dq.256({a})"
_NEAREST_OF_16 = "{out} = call <16 x i32> @llvm.x86.avx512.mask.cvtps2dq.512({a}, <16 x i32> poison, i16 -1, i32 4)"
_PLAIN_AVX2 = InstructionSet(
    "AVX2",
    _AVX2,
    lanes=8,
    tile_rows=5,
    tile_vectors=2,
    # This adds neighbouring products in 16 bits. The int8 scheme bounds its weights so that they cannot saturate.
    dot_bytes="""{out}.pairs = call <16 x i16> @llvm.x86.avx2.pmadd.ub.sw({a}, {b})
        {out}.fours = call <8 x i32> @llvm.x86.avx2.pmadd.wd(<16 x i16> {out}.pairs, <16 x i16> splat (i16 1))
        {out} = add {sums}, {out}.fours""",
    dot_shorts="""{out}.pairs = call <8 x i32> @llvm.x86.avx2.pmadd.wd({a}, {b})
        {out} = add {sums}, {out}.pairs""",
    nearest=_NEAREST_OF_8,
)
_AVX512_VNNI = InstructionSet(
    "AVX512-VNNI",
    (*_AVX512, "avx512vnni"),
    lanes=16,
    tile_rows=6,
    tile_vectors=4,
    dot_bytes="{out} = call <16 x i32> @llvm.x86.avx512.vpdpbusd.512({sums}, {a}, {b})",
    dot_shorts="{out} = call <16 x i32> @llvm.x86.avx512.vpdpwssd.512({sums}, {a}, {b})",
    nearest=_NEAREST_OF_16,
)

INSTRUCTION_SETS = (  # the fastest first
    _AVX512_VNNI,
    InstructionSet(
        "AVX-VNNI",
        (*_AVX2, "avxvnni"),
        lanes=8,
        tile_rows=6,
        tile_vectors=2,
        dot_bytes="{out} = call <8 x i32> @llvm.x86.avx512.vpdpbusd.256({sums}, {a}, {b})",
        dot_shorts="{out} = call <8 x i32> @llvm.x86.avx512.vpdpwssd.256({sums}, {a}, {b})",
        nearest=_NEAREST_OF_8,
    ),
    # These are AVX2's steps at twice the width. ONNX Runtime uses that width on Skylake servers, so we must too.
    replace(
        _AVX512_VNNI,
        name="AVX512",
        features=_AVX512,
        dot_bytes="""{out}.two = call <32 x i16> @llvm.x86.avx512.pmaddubs.w.512({a}, {b})
            {out}.four = call <16 x i32> @llvm.x86.avx512.pmaddw.d.512(<32 x i16> {out}.two, <32 x i16> splat (i16 1))
            {out} = add {sums}, {out}.four""",
        dot_shorts="""{out}.pairs = call <16 x i32> @llvm.x86.avx512.pmaddw.d.512({a}, {b})
            {out} = add {sums}, {out}.pairs""",
    ),
    # Zen 1 and 2 have one integer multiplier, so there it pays to widen the sums with adders instead.
    replace(
        _PLAIN_AVX2,
        name="AVX2-Zen",
        tile_rows=6,
        dot_pairs="""{out}.pairs = call <16 x i16> @llvm.x86.avx2.pmadd.ub.sw({a}, {b})
            {out} = bitcast <16 x i16> {out}.pairs to <8 x i32>""",
        processors=("znver1", "znver2"),
    ),
    _PLAIN_AVX2,
    InstructionSet(
        "Arm-DotProd",
        ("dotprod",),
        lanes=4,
        tile_rows=6,
        tile_vectors=4,
        dot_bytes="{out} = call <4 x i32> @llvm.aarch64.neon.sdot.v4i32.v16i8({sums}, {a}, {b})",
        dot_shorts="""{out}.a = sext {a} to <8 x i32>
            {out}.b = sext {b} to <8 x i32>
            {out}.all = mul <8 x i32> {out}.a, {out}.b
            {out}.low = call <4 x i32> @llvm.vector.extract(<8 x i32> {out}.all, i64 0)
            {out}.high = call <4 x i32> @llvm.vector.extract(<8 x i32> {out}.all, i64 4)
            {out}.pairs = call <4 x i32> @llvm.aarch64.neon.addp.v4i32(<4 x i32> {out}.low, <4 x i32> {out}.high)
            {out} = add {sums}, {out}.pairs""",
        nearest="{out} = call <4 x i32> @llvm.aarch64.neon.fcvtns.v4i32.v4f32({a})",
        pause="call void @llvm.aarch64.hint(i32 1)",
        lowest_byte=-128,
        is_timed=False,
    ),
)
MOST_PANEL = max(row.panel for row in INSTRUCTION_SETS)
MOST_LANES = max(row.lanes for row in INSTRUCTION_SETS)
MOST_TILE_ROWS = max(row.tile_rows for row in INSTRUCTION_SETS)
