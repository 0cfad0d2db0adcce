"""Turns steps into modules that the runtime can run.

A step meets the files in this order:

    memory.py    defines the variables, and the views of them, that a step works on
    steps.py     defines steps and their actions
    gpu.py       replaces the steps that a GPU cannot run as they are, and later checks a user's PTX
    cutting.py   cuts a program into segments, around the steps that XLA runs
    linking.py   runs a segment as one module, and finds the code of each step for assembly.py
    assembly.py  makes the module, with a thunk for each step
    liveness.py  lays out the module's scratch
    images.py    builds a step's generated C++
    cuda.py      builds a step's generated CUDA, and makes the thunks that launch it
    handlers.py  finds a step's XLA FFI handler, and encodes its attributes
"""
