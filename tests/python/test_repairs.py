"""Each function of JAX that we wrap has its fault without the repair, on just the versions that are repaired."""

import subprocess
import sys
import textwrap

import pytest
from support import PRELUDE

from jaxsplice._compat import repairs

# Each prints "right" if JAX has no fault.
PROGRAMS = {
    "FAILED_TOKENS": """
        def check(x):
            if x < 0:
                raise ArithmeticError
        function = jax.jit(lambda x, w: js.io_callback(check, None, x * (w @ w)[0, 0], ordered=True))
        weights = jnp.eye(300)
        for x in (-1, 1, -1):
            function(x, weights)
        try:
            jax.effects_barrier()
        except jax.errors.JaxRuntimeError:
            jax.effects_barrier()
            print("right")
    """,
    "HOISTED_EFFECTS": """
        ticks = []
        step = lambda x, _: (2 * x, js.io_callback(lambda: ticks.append(1), None))
        jax.jit(jax.grad(lambda x: jax.lax.scan(step, x, length=3)[0]))(1.0)
        jax.effects_barrier()
        print("right" if len(ticks) == 3 else ticks)
    """,
    "TOKEN_ONLY_CALLS": """
        seen = []
        note = lambda i: js.io_callback(lambda i: seen.append(int(i)), None, i, ordered=True)
        inner = jax.jit(lambda: jax.lax.fori_loop(0, 3, lambda i, _: (note(i), i)[1], 0))
        middle = jax.jit(lambda: inner() + inner())
        jax.jit(lambda x: x + js.io_callback(lambda: 1, jnp.int32(0), ordered=True) + middle())(1)
        jax.effects_barrier()
        print("right" if seen == [0, 1, 2] * 2 else seen)
    """,
}


def without(name):
    """As on a JAX that has renamed the function."""
    return f"object.__setattr__(js._compat.repairs.{name}, 'target', js._compat.repairs.{name}.target + '_gone')\n"


def output_of(code):
    return subprocess.run([sys.executable, "-c", PRELUDE + code], capture_output=True, text=True, timeout=100).stdout


def test_every_repair_has_a_program():
    assert {name for name, value in vars(repairs).items() if isinstance(value, repairs.Repair)} == set(PROGRAMS)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_fault_and_its_repair(name):
    repair, program = getattr(repairs, name), textwrap.dedent(PROGRAMS[name])
    assert repair.applies == repair.has_fault
    assert output_of(program) == "right\n"
    assert (output_of(without(name) + program) != "right\n") == repair.has_fault


def test_every_feature_works_without_them():
    code = """
        from jaxsplice._tools import trials
        for trial in (trials.callbacks, trials.channels, trials.exports, trials.programs):
            trial()
        js.send(channel := js.Channel("eager"), 5)
        compiled = jax.jit(lambda x: js.debug_print("{}", x, ordered=True)).lower(0).compile()
        for x in (1, 2, 3):
            compiled(x)
        jax.effects_barrier()
        print(channel.get(timeout=0))
    """
    assert output_of("".join(map(without, PROGRAMS)) + textwrap.dedent(code)).split() == ["1", "2", "3", "5"]
