"""Schedules a program for a CPU: its lanes, tiles and threads."""
