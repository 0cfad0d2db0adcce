"""Finds the axes that a run of statements never mixes, and makes each a loop whose trips are independent."""
