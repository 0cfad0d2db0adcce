"""Writes the final IR as C++."""
