"""JAXSPLICE_DIFFERENTIABLE under JAX's transformations, against the same functions in plain JAX."""

import functools

import autodiff_support as plain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autodiff_support import BIAS, SOURCE, agree, along_itself, gradient, loss, positive
from support import close, f32, fails, mesh, random, run_python, sharded

import jaxsplice as js


@pytest.fixture(scope="module")
def kernels():
    return js.cpp.load(SOURCE, flags=["-Wall", "-Wextra", "-Werror"])


@pytest.fixture(scope="module")
def decay(kernels):
    return lambda p, t: kernels.decay(p, t, terms=p.shape[-1] // 2)


@pytest.fixture(scope="module")
def medley(kernels):
    return functools.partial(kernels.medley, k=4, rate=0.5, bias=BIAS, mode="tanh")


# With 4 parameters a vjp takes forward mode, and with 12 the tape.
SIZES = pytest.mark.parametrize("size", [4, 12])


@SIZES
def test_first_order(decay, size):
    p, t = positive(size), positive(7)
    for transform in (gradient(0, 1), along_itself, lambda f: jax.jacfwd(f, (0, 1)), lambda f: jax.jacrev(f, (0, 1))):
        agree(transform, decay, plain.decay, p, t)
    close(jax.grad(decay, (0, 1))(p, 0.5)[0], jax.grad(plain.decay)(p, 0.5))  # eagerly, with a Python float


@SIZES
@pytest.mark.parametrize("modes", ["fr", "rr", "rf", "ff"])
def test_second_order(decay, size, modes):
    outer, inner = ({"f": jax.jacfwd, "r": jax.jacrev}[mode] for mode in modes)
    agree(lambda f: outer(inner(loss(f), (0, 1)), (0, 1)), decay, plain.decay, positive(size), positive(3))


@SIZES
def test_third_order(decay, size, x64):
    args = positive(size, dtype=float), positive(2, dtype=float)
    agree(lambda f: jax.jacrev(jax.jacfwd(jax.jacrev(loss(f)))), decay, plain.decay, *args)


def test_elementwise(kernels):
    args = random(5, 1), random(70, seed=1), np.float32(0.7)
    for transform in (gradient(0, 1, 2), gradient(1), along_itself):
        agree(transform, kernels.wave, plain.wave, *args)
    agree(lambda f: jax.hessian(loss(f), (0, 1, 2)), kernels.wave, plain.wave, random(3), random(3), random(1))


@pytest.mark.parametrize("size", [2, 5])
def test_every_kind_of_parameter(medley, size):
    args = random(3, size), random(size, size) / 2, np.array([0, 1, 1], np.int32), np.float32(1.5)
    fixed = lambda f: lambda state, matrix: f(state, matrix, *args[2:])
    agree(gradient(0, 1), medley, plain.medley, *args)
    agree(along_itself, fixed(medley), fixed(plain.medley), *args[:2])
    if size == 5:
        agree(lambda f: gradient(0, 1)(lambda *xs: f(*xs)[1]), medley, plain.medley, *args)
        agree(lambda f: jax.hessian(loss(f), (0, 1)), medley, plain.medley, *args)
    with fails("pick is negative"):
        jax.jit(jax.grad(lambda *xs: sum(y.sum() for y in medley(*xs)), (0, 1)))(*args[:2], -1, 1.0)[0].item(0)


def test_operands_without_a_derivative(medley):
    args = random(2), random(2, 2), 1, 1.5
    for transform in (jax.grad, jax.jacfwd):
        with pytest.raises(js.DerivativeError, match=r"medley in operand 3, which is not of type T.*stop_gradient"):
            transform(loss(medley), 3)(*args)
    assert jax.grad(loss(medley), (0, 1, 2), allow_int=True)(*args)[2].dtype == jax.float0
    stopped = lambda state, matrix, pick, weight: medley(state, matrix, pick, jax.lax.stop_gradient(weight))
    assert jax.grad(loss(stopped), (0, 1, 3))(*args)[2] == 0


def test_many_inputs(kernels, x64):
    x = random(2, 100_000, dtype=float)
    agree(lambda f: jax.grad(lambda x: f(x).sum()), kernels.rosenbrock, plain.rosenbrock, x)
    product = lambda f: lambda x: jax.jvp(jax.grad(f), (x,), (x[::-1],))
    agree(product, kernels.rosenbrock, plain.rosenbrock, x[0])


@pytest.mark.parametrize("shape", [(3,), (100_003,), (37, 5), (5, 37)])
def test_a_large_operand_that_the_batch_shares(kernels, shape):
    table, x = random(5000), positive(*shape) * 3000
    agree(gradient(0, 1), kernels.interpolate, plain.interpolate, table, x, tolerance=2e-3)
    compiled = jax.jit(gradient(0, 1)(kernels.interpolate)).lower(table, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * x.nbytes + 200 * table.nbytes


@SIZES
def test_broadcasting_and_vmap(decay, size):
    grad = gradient(0, 1)
    agree(grad, decay, plain.decay, positive(6, 1, size), positive(9))
    agree(grad, decay, plain.decay, positive(size), positive(0))
    agree(lambda f: jax.vmap(grad(f), (None, 1)), decay, plain.decay, positive(size), positive(9, 3))
    agree(lambda f: jax.vmap(grad(f), (1, None)), decay, plain.decay, positive(size, 3), positive(9))
    agree(
        lambda f: grad(jax.vmap(jax.vmap(f, (None, 0)), (0, None))), decay, plain.decay, positive(2, size), positive(5)
    )
    agree(lambda f: jax.hessian(loss(f), (0, 1)), decay, plain.decay, positive(2, 1, size), positive(5))


@SIZES
def test_control_flow_and_transposition(decay, size):
    def stepped(f):
        step = jax.checkpoint(lambda p, t: jax.lax.cond(t > 1, f, lambda p, t: t * f(p, t / 2), p, t))
        return lambda p, t: jax.lax.scan(lambda t, _: (step(p, t), t), t, length=4)

    agree(lambda f: gradient(0, 1)(stepped(f)), decay, plain.decay, positive(size), np.float32(1.2))

    def twice(f):
        def run(p, t):
            y, pull = jax.vjp(f, p, t)
            return jax.linear_transpose(pull, y)((p, t))

        return run

    agree(twice, decay, plain.decay, positive(size), positive(9))


@SIZES
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_sharding(decay, size, kind):
    devices = mesh(4, explicit=kind == "explicit")
    p, t = positive(size), positive(256)
    expected = gradient(0, 1)(plain.decay)(p, t), jax.hessian(loss(plain.decay), (0, 1))(p, t)[0][0]
    f = jax.shard_map(decay, mesh=devices, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))
    f = f if kind == "manual" else decay
    with jax.set_mesh(devices):
        args = sharded(p, devices), sharded(t, devices, "x")
        compiled = jax.jit(gradient(0, 1)(f)).lower(*args).compile()
        found = compiled(*args), jax.jit(jax.hessian(loss(f)))(*args)
    jax.tree.map(lambda a, b: close(a, b, 2e-4), found, expected)
    assert found[0][1][1].sharding.spec == jax.P("x")
    assert "all-gather" not in compiled.as_text()


@SIZES
def test_fused(decay, size):
    def descend(f):
        step = lambda t: lambda _, p: p - 0.01 * jax.grad(loss(f), (0, 1))(p, t)[0]
        return lambda p, t: jax.lax.fori_loop(0, 5, step(t), p)

    args = positive(size), positive(9)
    close(js.fuse(descend(decay), strict=True)(*args), descend(plain.decay)(*args))
    found = jax.grad(js.fuse(loss(decay), strict=True), (0, 1))(*args)
    jax.tree.map(close, found, jax.grad(loss(plain.decay), (0, 1))(*args))


def test_export_carries_derivatives(decay, tmp_path):
    (rows,) = jax.export.symbolic_shape("rows")
    js.export.save(tmp_path / "f", lambda p, t: decay(p, t).sum(), f32(12), f32(rows), vjp_order=2)
    p, t = positive(12), positive(5)
    twice = lambda f: jax.grad(lambda p: jnp.sum(jax.grad(f)(p, t) ** 2))(p)
    np.savez(tmp_path / "args", p=p, t=t)
    code = """
        f, args = js.export.load(sys.argv[1] + "/f", trust=True), np.load(sys.argv[1] + "/args.npz")
        print(*jax.grad(lambda p: jnp.sum(jax.grad(f)(p, args["t"]) ** 2))(args["p"]))
    """
    output = run_python(code, tmp_path, env={"PATH": "", "JAXSPLICE_CACHE_DIR": tmp_path / "empty"})
    close(np.array(output.split(), float), twice(lambda p, t: plain.decay(p, t).sum()), 1e-4)


@pytest.mark.parametrize("target", ["host", pytest.param("hexagon-v68", marks=pytest.mark.cross)])
def test_standalone(kernels, target, tmp_path):
    both = lambda wave, rosenbrock: jax.grad(lambda x: wave(x[:3], x[3:6], x[6]).sum() + rosenbrock(x))
    x = random(2000) / 2
    artifact = js.aot.build(both(kernels.wave, kernels.rosenbrock), x, target=target, out_dir=tmp_path)
    close(artifact.run(x), both(plain.wave, plain.rosenbrock)(x), 1e-3)


def test_check_op_and_help(kernels, decay):
    assert all(js.testing.check_op(decay, positive(4, 4), positive(4), reference=plain.decay).values())
    assert "A sum of exponentials." in kernels.decay.__doc__
    assert "differentiable in x0, x1." in kernels.medley.__doc__
    assert list(kernels) == ["decay", "interpolate", "medley", "rosenbrock", "wave"]
