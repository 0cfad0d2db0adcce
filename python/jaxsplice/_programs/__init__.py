"""This front end records the steps of a buffer program (js.thunks), and runs them as one JAX operation.

    tracing.py      is thunks.jit, which traces a program's body and binds the operation
    buffer.py       has the objects that the body sees in place of its memory
    recorder.py     collects the body's steps, and refuses those that could go wrong
    calls.py        records the steps that call a C++ kernel, a Python function or a JAX function
    collectives.py  records collectives, as steps that are left to XLA
    program.py      defines the operation, and lowers it

Most steps become thunks as they are. Those of thunks.call_jax hold a jaxpr, which program.py sends down the route, by
way of `_partition.splicing`, once the target is known.
"""
