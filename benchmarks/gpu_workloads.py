"""The programs that set the speed targets of generated CUDA. A target holds against XLA on the same GPU."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import pallas_workloads
import program_workloads

import jaxsplice as js


class Workload(NamedTuple):
    name: str
    target: float  # XLA's time divided by ours
    plain: Callable[..., Any]
    ours: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]  # of its arguments, which are standard normal


on_a_gpu = functools.partial(js.fuse, platforms=("cpu", "cuda"))


def fused(name: str, target: float, function: Callable[..., Any], shapes: tuple[tuple[int, ...], ...]) -> Workload:
    return Workload(name, target, function, on_a_gpu(function), shapes)


def rowwise(name: str, function: Callable[..., Any], shape: tuple[int, int]) -> Workload:
    tiled = pallas_workloads.rowwise(name, function, shape).tiled
    return Workload(f"Pallas {name}", 0.9, function, functools.partial(tiled, js.pallas.pallas_call), (shape,))


def predators(rates: jax.Array) -> jax.Array:
    """Lotka and Volterra's system, with adaptive steps and diffrax's defaults otherwise."""
    field = lambda t, y, k: jnp.stack([k[0] * y[0] - y[0] * y[1], y[0] * y[1] - k[1] * y[1]])
    start, controller = jnp.float32([1, 2]), diffrax.PIDController(1e-5, 1e-7)
    saved = diffrax.SaveAt(ts=jnp.linspace(0, 20, 50))
    term, solver = diffrax.ODETerm(field), diffrax.Tsit5()
    return diffrax.diffeqsolve(
        term, solver, 0, 20, 0.01, start, 1 + rates**2 / 4, stepsize_controller=controller, saveat=saved
    ).ys


WORKLOADS = (
    fused("65,536 Lorenz systems", 10, *program_workloads.ode_ensemble(65_536, 1000)[2:]),
    Workload("16,384 solves by diffrax", 10, jax.vmap(predators), jax.vmap(on_a_gpu(predators)), ((16_384, 2),)),
    fused("one Kalman filter", 20, *program_workloads.kalman(5000, 2)[2:]),
    rowwise("gelu", jax.nn.gelu, (65_536, 2048)),
    rowwise("softmax", jax.nn.softmax, (65_536, 2048)),
    rowwise("layer norm", pallas_workloads.layer_norm, (65_536, 2048)),
)
