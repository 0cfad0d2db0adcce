"""Schedules a program for a GPU: which kernels are launched, and what each block and each thread of them does."""
