"""Rewrites that leave less to do, one to a file."""
