"""Chooses how each nest of independent loops runs: in lanes, in tiles, on threads."""
