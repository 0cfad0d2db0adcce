"""Writes the final IR as the source text of C++ or CUDA.

The entries are source.py for a CPU and cuda.py for a GPU. Both write statements (statements.py) and their expressions
(values.py) as a tree of lines (code.py). For a CPU, functions.py then cuts that tree into functions.
"""
