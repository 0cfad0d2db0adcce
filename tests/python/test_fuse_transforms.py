"""js.fuse under JAX's transformations, and with them inside."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import assert_same, check, operations, recurrence
from jax import lax
from jax.experimental import io_callback
from support import close, fails, mesh, only_xla, random, sharded

import jaxsplice as js

W, XS, BATCH = 0.5 * random(3, 3), random(6, 3), random(8, 6, 3)


def branching(w, xs):
    """Its batched form runs each element on its own."""
    return lax.cond(xs[0, 0] > 0, recurrence, lambda w, xs: (w * w).sum() * xs[1, 1], 2 * w, xs)


def over_batch(f):
    return lambda w, xs: jax.vmap(f, (None, 0))(w, xs * BATCH).sum()


UNDER = {
    "grad": lambda f: jax.value_and_grad(f, (0, 1)),
    "jvp": lambda f: lambda *xs: jax.jvp(f, xs, xs),
    "hessian": jax.hessian,
    "linearize": lambda f: lambda *xs: jax.linearize(f, *xs)[1](*xs),
    "linear_transpose": lambda f: lambda *xs: jax.linear_transpose(jax.linearize(f, *xs)[1], *xs)(1.0),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "checkpoint with a policy": lambda f: jax.grad(jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable)),
    "scan": lambda f: jax.grad(lambda w, xs: lax.scan(lambda c, _: (c + f(w, xs * c), None), 0.5, length=2)[0]),
}


@pytest.mark.parametrize("name", UNDER)
@pytest.mark.parametrize("kind", ["plain", "element by element"])
def test_derivatives_stay_fused(name, kind):
    f, batched = (recurrence, lambda f: f) if kind == "plain" else (branching, over_batch)
    under = lambda f: UNDER[name](batched(f))
    check(f, W, XS, under=under, tolerance=1e-4)
    assert not {"tanh", "dot_general", "case"} & set(operations(under(js.fuse(f)), W, XS))


def test_transformations_inside_are_one_module():
    f = jax.vmap(jax.grad(jax.checkpoint(recurrence)), (None, 0))
    check(f, W, BATCH)
    assert operations(js.fuse(f), W, BATCH) == ["module"]


def test_a_linear_function_transposes():
    check(lambda x: jnp.cumsum(W @ x), XS[0], under=lambda f: lambda x: jax.linear_transpose(f, x)(x))


def test_custom_rules_are_respected(lib):
    wrong_forward = jax.custom_jvp(jnp.sin)
    wrong_forward.defjvp(lambda primals, tangents: (wrong_forward(*primals), 3 * primals[0] * tangents[0]))
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))
    kernel = js.with_derivatives(lib.sine, vjp=lambda primals, g: (g * jnp.cos(primals[0]),))
    f = lambda x, n: (wrong_forward(x) * n).sum() + 5 * clipped(x).sum() + kernel(x).sum()
    close(jax.grad(js.fuse(f, strict=True))(XS, 2), 6 * XS + 0.1 + np.cos(XS))
    assert jax.grad(jax.grad(js.fuse(wrong_forward)))(0.7) == 3


@pytest.mark.parametrize("f, batched", [(recurrence, lambda f: f), (recurrence, over_batch), (branching, over_batch)])
def test_residuals_are_no_larger_than_under_jit(f, batched):
    def residuals(wrap):
        pullback = jax.eval_shape(lambda *xs: jax.vjp(batched(wrap(f)), *xs)[1], W, XS)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pullback))

    assert residuals(js.fuse) <= residuals(jax.jit)


@pytest.mark.parametrize("f", [recurrence, branching])
def test_vmap_along_any_axes(f):
    both = lambda w, xs: (f(w, xs), 2 * w)
    check(both, W, BATCH.transpose(1, 0, 2), under=lambda f: jax.vmap(f, (None, 1), (0, None)))
    check(f, random(2, 3, 3), BATCH, under=lambda f: jax.vmap(jax.vmap(f, (None, 0)), (0, None)))
    assert jax.vmap(js.fuse(f), (None, 0))(W, BATCH[:0]).shape == (0,)


@pytest.mark.parametrize("size", [3, 70])
@pytest.mark.parametrize("callback", [io_callback, js.io_callback])
def test_each_element_has_just_its_own_effects(size, callback):
    seen, reported = [], []

    def count_down(n):
        lax.cond(n % 3 == 0, lambda: jax.debug.callback(lambda n: reported.append(int(n)), n), lambda: None)
        step = lambda k: (callback(lambda n, k: seen.append((int(n), int(k))), None, n, k), k - 1)[1]
        return lax.while_loop(lambda k: k > 0, step, n % 4)

    assert not jax.vmap(js.fuse(count_down, strict=True))(np.arange(size)).any()
    jax.effects_barrier()
    assert sorted(reported) == list(range(0, size, 3))
    assert sorted(seen, key=lambda pair: pair[0]) == [(n, k) for n in range(size) for k in range(n % 4, 0, -1)]


def test_a_batch_of_tangents_leaves_the_values_and_the_effects_single():
    seen = []

    def f(w, xs):
        lax.cond(xs[0, 0] < 9, lambda: jax.debug.callback(seen.append, w[0, 0]), lambda: None)
        return lax.scan(lambda c, x: (c + branching(w, xs * x), None), 0.0, xs[0])[0]

    assert_same(jax.jacfwd(js.fuse(f))(W, XS), jax.jacfwd(f)(W, XS), 1e-4)
    jax.effects_barrier()
    assert len(seen) == 2


def test_a_counter_that_all_elements_share_is_not_batched():
    f = lambda xs: lax.scan(lambda c, x: ((c[0] + 1, c[1] + branching(W, xs * x)), None), (0, 0.0), xs[0])[0]
    check(f, BATCH, under=lambda f: jax.vmap(f, out_axes=(None, 0)))


def test_ordered_effects_go_element_by_element():
    seen = []
    note = lambda x: io_callback(lambda x: seen.append(int(x)), None, x, ordered=True)
    jax.vmap(js.fuse(lambda x: (note(x), note(-x))))(np.arange(1, 41))
    jax.effects_barrier()
    assert seen == [sign * k for k in range(1, 41) for sign in (1, -1)]


def test_a_branch_that_is_not_taken_raises_nothing_and_need_not_end(lib):
    def f(x):
        root = lax.cond(x >= 0, lib.checked_sqrt, lambda x: -x, x)
        return root + lax.cond(x > 0, lambda: lax.while_loop(lambda y: y < 9, lambda y: 2 * y, x), lambda: 0.0)

    x = np.float32([-4, 4, 0, 1] * 9)
    close(jax.vmap(js.fuse(f, strict=True))(x), np.float32([4, 18, 0, 17] * 9))
    with fails("kernel 'checked_sqrt' failed: negative"):
        jax.vmap(js.fuse(lambda x: lax.cond(x > -9, lib.checked_sqrt, lambda x: x, x)))(x).block_until_ready()
    with pytest.warns(js.FallbackWarning):
        close(jax.vmap(js.fuse(lambda x: only_xla(f(x))))(x[:4]), np.float32([4, 18, 0, 17]))


def test_a_function_that_needs_the_batch_gets_it():
    doubled = jax.custom_batching.custom_vmap(lambda x: x)
    doubled.def_vmap(lambda size, batched, x: (x * size, True))
    named = lambda f: jax.vmap(f, (None, 0), axis_name="i")
    check(lambda w, xs: doubled(branching(w, xs)), W, BATCH, under=named)
    f = lambda w, xs: lax.pmean(branching(w, xs), "i") + lax.axis_index("i")
    check(f, W, BATCH, under=named)
    check(f, random(2, 3, 3), BATCH, under=lambda f: named(jax.vmap(f, (0, None))))


def communication(function, *args):
    text = jax.jit(function).lower(*args).compile().as_text()
    return set(re.findall(r"all-gather|all-reduce|all-to-all|collective-permute", text))


@pytest.mark.parametrize("explicit", [False, True], ids=["automatic", "explicit"])
@pytest.mark.parametrize("f", [recurrence, branching])
def test_a_sharded_batch_stays_sharded(f, explicit):
    devices, expected = mesh(2, 2, explicit=explicit), jax.vmap(f, (None, 0))(W, BATCH)
    xs = sharded(BATCH, devices, "y")
    with jax.set_mesh(devices):
        for g in jax.vmap(js.fuse(f), (None, 0)), js.fuse(jax.vmap(f, (None, 0))):
            result = jax.jit(g)(W, xs)
            close(result, expected)
            assert result.sharding.shard_shape(result.shape) == (4,) and not communication(g, W, xs)


@pytest.mark.parametrize("inside", [False, True])
def test_a_sharded_batch_only_sums_its_gradient(inside):
    def step(wrap):
        return jax.value_and_grad(lambda w, xs: jax.vmap(wrap(recurrence), (None, 0))(w, xs).mean() + (w**2).sum())

    fused, xs = js.fuse(step(jax.jit)) if inside else step(js.fuse), sharded(BATCH, mesh(4), "x")
    assert_same(jax.jit(fused)(W, xs), step(jax.jit)(W, BATCH))
    assert communication(fused, W, xs) == {"all-reduce"}


def test_sharded_kernels_keys_and_mixed_batches(lib):
    xs = sharded(BATCH, mesh(4), "x")
    f = lambda xs: lib.center(2 * xs, scale=1.0) + jnp.arange(8)[:, None, None] + BATCH[:, :1]
    check(f, xs)
    assert not communication(js.fuse(f), xs)
    check(lambda xs: (xs - xs.mean(0), xs.max(0), jnp.cumsum(xs, 0), xs[::-1]), xs)
    check(jax.vmap(jax.random.split), sharded(jax.random.split(jax.random.key(0), 8), mesh(4), "x"))
    seen = []
    js.fuse(lambda xs: io_callback(seen.append, None, xs.sum()))(xs)
    jax.effects_barrier()
    close(np.array(seen), BATCH.sum()[None], 1e-4)


def test_shard_map_outside_and_inside():
    local = lambda w, xs: lax.psum(recurrence(w, xs[0]), "x")
    mapped = lambda f: jax.shard_map(f, mesh=mesh(4), in_specs=(jax.P(), jax.P("x")), out_specs=jax.P())
    check(local, W, BATCH, under=lambda f: jax.grad(mapped(f)), strict=False)
    check(mapped(local), W, BATCH, strict=False, tolerance=1e-4)
    for g in mapped(js.fuse(local)), js.fuse(mapped(local)):
        assert "tanh" not in operations(g, W, BATCH)
    with pytest.raises(js.UnsupportedError, match="psum.*other devices"):
        mapped(js.fuse(local, strict=True))(W, BATCH)
