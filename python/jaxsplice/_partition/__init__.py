"""Decides what in a jaxpr is generated, what is a thunk, and what is left to XLA.

A jaxpr meets the files in this order:

    splicing.py      is the entry for a jaxpr that is a step of a program; a fused function starts at the next file
    dividing.py      divides the equations into pieces and cuts
    cuts.py          reports what is left to XLA, and why
    xla_cost.py      says which equations XLA runs faster
    work.py          counts the work in equations, and estimates their time on a CPU for both sides
    route.py         asks the rules whether they take an equation, and later lowers a piece and generates its code
    reachability.py  says whether a branch that a rule refuses can ever run
    calls.py         has the rules for kernels, callbacks and FFI handlers, which generated code calls as thunks
    pieces.py        sends a piece down the route, and returns one equation that runs the resulting step
    giving_up.py     wraps that equation, on a GPU, so that XLA runs the piece again if its code gives up
    sharded.py       runs a piece in parts, on several CPU devices, when JAX lowers that equation
"""

from . import calls  # noqa: F401 (importing it registers its rules)
