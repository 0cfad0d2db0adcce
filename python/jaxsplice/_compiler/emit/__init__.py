"""Writes the final IR as the source text of C++ or CUDA."""
