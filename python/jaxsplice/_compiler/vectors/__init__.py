"""Turns loops over lanes into operations on vectors, and all other axes into plain loops."""
