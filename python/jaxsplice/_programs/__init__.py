"""Buffer programs: recording their steps, compiling JAX functions into more of them, and making modules."""
