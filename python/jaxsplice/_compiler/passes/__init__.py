"""Rewrites of the IR that suit any target, one to a file."""
