"""Kernels are Python functions. Called on symbolic values, they write LLVM IR, which llvmlite compiles.

A kernel checks nothing. Its caller makes sure of every size, and rounds each row of a buffer up to whole panels.
"""
