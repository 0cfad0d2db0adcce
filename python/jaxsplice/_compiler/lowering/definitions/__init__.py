"""Primitives that are written in JAX, in terms of simpler ones, and are then lowered like a user's code.

rules/defined.py registers them. The linear algebra takes one matrix and the sorts take one row; a batch is their vmap.
"""
