"""Primitives written in JAX, with simpler ones. Each function takes one matrix or row; a batch of them is its vmap."""
