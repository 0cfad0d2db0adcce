import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import HEADER, f32, random, run_python

import jaxsplice as js
from jaxsplice.testing import check_op

# A plain cast would be seen in the source, and the kernel would get a copy.
CASTS_AWAY_CONST = """
float f(js::In<float, 1> x) { return ++*reinterpret_cast<float*>(reinterpret_cast<uintptr_t>(x.data())); }
JAXSPLICE_KERNEL(f, "(n)->()", f);
"""


def unmet(report):
    return [name for name, holds in report.items() if not holds]


def test_everything_holds(lib):
    center = functools.partial(lib.center, scale=2)
    report = check_op(js.linear(center, center), random(3, 5), reference=lambda x: 2 * (x - x.mean(-1, keepdims=True)))
    assert dict(report) == dict.fromkeys(
        ["outputs", "reference", "jit", "vmap", "derivatives", "sharding", "export"], True
    )


def test_says_what_is_unavailable(lib):
    assert unmet(check_op(lambda x: lib.top(x, k=2), random(5))) == ["derivatives"]
    report = check_op(lambda x: js.pure_callback(np.sin, x, x), random(5))
    assert unmet(report) == ["vmap", "derivatives", "sharding", "export"]
    assert "vmap_method" in str(report)
    gathering = check_op(lambda x: js.pure_callback(np.sin, x, x, vmap_method="expand_dims"), random(5))
    assert "operands are gathered" in str(gathering)
    assert unmet(check_op(lambda: lib.iota(n=3))) == ["vmap", "derivatives", "sharding"]


def test_catches_an_unwritten_output():
    def skips_last(context, out, x):
        np.asarray(out)[:-1] = np.asarray(x)[:-1]

    with pytest.raises(AssertionError, match="outputs +FAILS: an output is left unwritten"):
        check_op(jax.jit(js.buffer_callback(skips_last, f32(3))), np.float32([1, -1, 2]))


def test_catches_a_write_to_an_operand():
    with pytest.raises(AssertionError, match="wrote to its operand 0"):
        check_op(js.cpp.load_inline(HEADER + CASTS_AWAY_CONST).f, random(3))


def test_catches_wrong_values_and_wrong_batching(lib):
    with pytest.raises(AssertionError, match="reference +FAILS"):
        check_op(lib.sine, random(4), reference=lambda x: np.sin(x) * 1.01)
    with pytest.raises(AssertionError, match="(?s)jit +holds.*vmap +FAILS"):
        check_op(js.host_op(lambda x: x - x.mean(), "(n)->(n)", vectorize=False), 5 + random(4))


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
def test_derivatives(x64, dtype):
    f = js.host_op(lambda x, y: np.sin(x) * y[..., ::-1], "(n),(n)->(n)")
    x, y = (random(20, seed=seed).astype(dtype) * (1 + 0.5j if dtype == "c8" else 1) for seed in (0, 1))

    def rules(scale=1, flip=True):
        return {
            "jvp": lambda p, t: (
                jnp.cos(p[0]) * p[1][::-1] * t[0] * scale + jnp.sin(p[0]) * (t[1][::-1] if flip else t[1])
            ),
            "vjp": lambda p, ct: (jnp.cos(p[0]) * p[1][::-1] * ct * scale, (jnp.sin(p[0]) * ct)[:: -1 if flip else 1]),
        }

    assert check_op(js.with_derivatives(f, **rules()), x, y)["derivatives"]
    for mode in ("jvp", "vjp"):
        for operand, wrong in enumerate([rules(scale=1.05), rules(flip=False)]):
            with pytest.raises(AssertionError, match=f"the {mode} of result 0 along operand {operand}"):
                check_op(js.with_derivatives(f, **{**rules(), mode: wrong[mode]}), x, y)


def test_derivatives_where_finite_differences_struggle():
    assert check_op(jnp.sin, np.float32([3000.5, 1e4]))["derivatives"]
    assert check_op(jnp.log, np.float32([3000.5, 1e4]))["derivatives"]
    assert check_op(jax.nn.relu, np.float32([0, 1, -1]))["derivatives"]
    assert "too imprecise" in str(check_op(lambda x: jnp.sin(x) + 1e4, random(3)))
    drops_one = js.with_derivatives(lambda x: 2 * x, lambda p, t: 2 * t[0], lambda p, ct: (2 * ct).at[-1].set(0))
    with pytest.raises(AssertionError, match="the vjp"):
        check_op(drops_one, np.ones(1000, "f4"))


def test_one_mode_is_noted():
    double = js.host_op(lambda x: 2 * x, "()->()")
    custom = jax.custom_vjp(double)
    custom.defvjp(lambda x: (double(x), None), lambda _, ct: (double(ct),))
    for f in (js.with_derivatives(double, vjp=lambda _, ct: double(ct)), custom):
        assert "holds: in reverse mode only" in str(check_op(f, random(3)))


def test_sharding_is_checked_in_a_process_with_one_device():
    code = "print(len(jax.devices()), js.testing.check_op(js.host_op(np.sin, '()->()'), np.ones(3))['sharding'])"
    assert run_python(code) == "1 True\n"
