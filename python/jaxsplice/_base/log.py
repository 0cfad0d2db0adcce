"""Holds the logger that says what was fused, what was left to XLA, and why."""

import logging

logger = logging.getLogger("jaxsplice")


def show() -> None:
    """Print the logger's messages on the standard error, whatever the program does with its own logging."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("jaxsplice: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
