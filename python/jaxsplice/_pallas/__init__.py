"""This front end turns the grid and the blocks of a pallas_call into loops, for the compiler.

    claims.py    decides which calls jaxsplice compiles, and gives JAX the lowering rule for them
    lowering.py  is that rule, for a call that stands among XLA's operations
    rule.py      has the compiler's rules for a call, whether it stands alone or inside other generated code
    arrays.py    gives the call's operands and results their memory
    blocks.py    finds the block of an array that a step sees
    edges.py     deals with the blocks that overhang their arrays
    grid.py      makes the loops, and decides which of them are independent
    promises.py  reads which axes the user has called "parallel"
    printing.py  implements pl.debug_print
    cores.py     rewrites pl.kernel and pl.core_map as a pallas_call
    capture.py   lets a kernel capture arrays
    autotune.py  chooses between versions of a function by timing them

lowering.py makes the call a piece of one equation, and sends that down the route. The route comes back to rule.py, as
it does for a call inside a fused function. In this folder, a "step" is a run of the kernel at one point of the grid.
"""

from . import rule  # noqa: F401 (importing it registers it)
