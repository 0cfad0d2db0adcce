"""This front end, js.aot, builds libraries that run a JAX function without Python or XLA.

    plan.py      traces the function, and works out the library's module, its weights and the code that it calls
    glue.py      writes the C header, the C++ entry point, and a program that calls the library
    building.py  compiles and links all of that
    manifest.py  packs and finds the description that a library carries
    artifact.py  runs a library that has been built, natively or under QEMU

plan.py makes the whole function one step that holds a jaxpr, and sends it down the route by way of
`_partition.splicing`. A library has no XLA to fall back on, so any cut is an error.
"""
