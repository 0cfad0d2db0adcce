"""Replaces the numbers that C++ has no type for: complex numbers, and floats and integers of up to eight bits."""
