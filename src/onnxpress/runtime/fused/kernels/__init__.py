"""Kernels are Python functions. Called on symbolic values, they emit LLVM IR, which llvmlite compiles.

A kernel checks nothing. Its caller validates every size, and pads each buffer row to whole panels (tile widths).
"""
