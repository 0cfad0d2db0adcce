"""Libraries that run a JAX function without Python or XLA."""
