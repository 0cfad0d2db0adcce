"""Buffer programs: recording their steps, and running those as a JAX operation."""
