"""The fused engine: a model's transformer layers in our own kernels, and the rest of it in ONNX Runtime.

A bundle holds programs (`program.py`): plain data that lists operations on matrices, with offsets into the ONNX file.
At load, `sizes.py` checks that a program's sizes agree, and nothing after it checks again. `weights.py` packs the
weights into panels, `fusion.py` joins elementwise operators to the kernel that makes their input, and `schedule.py`
writes the table of kernel calls. At each call, `sequences.py` groups the sequences by their masks, and each thread goes
through the table in `kernels/driver.py`, a cache-sized band of rows at a time.

Widths are arguments and not constants, so layers and models share their compiled kernels. No sum depends on a row's
neighbours or on the number of threads, so an answer has the same bits in any batch.
"""
