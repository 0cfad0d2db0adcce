"""Rewrites of the IR that suit any target, one to a file. pipeline.py gives the order of the main ones.

Each file opens with an example, which tests/python/test_passes.py holds, and ir/printer.py explains the notation.

Many passes take `local`, the set of buffers that nothing outside the given body uses. A pass is free to reshape,
replace or remove those.
"""
