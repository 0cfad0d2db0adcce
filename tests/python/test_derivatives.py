"""with_derivatives and linear, against JAX's derivatives of the same function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import close, mesh, random, sharded

import jaxsplice as js


def opaque(fn, signature="()->()"):
    return js.host_op(fn, signature)


def reference(x, y):
    return jnp.sin(x) * y


value = opaque(lambda x, y: np.sin(x) * y, "(),()->()")
pushed = opaque(lambda x, y, dx, dy: np.cos(x) * y * dx + np.sin(x) * dy, "(),(),(),()->()")
pulled = opaque(lambda x, y, ct: (np.cos(x) * y * ct, np.sin(x) * ct + 0 * y), "(),(),()->(),()")
opaque_jvp = lambda primals, tangents: pushed(*primals, *tangents)
opaque_vjp = lambda primals, cotangent: pulled(*primals, cotangent)
plain_jvp = lambda p, t: jnp.cos(p[0]) * p[1] * t[0] + jnp.sin(p[0]) * t[1]
plain_vjp = lambda p, ct: (jnp.cos(p[0]) * p[1] * ct, jnp.sin(p[0]) * ct)

total = lambda f: lambda x, y: (f(x, y) ** 2).sum()
grad = lambda f: jax.grad(total(f), (0, 1))
FIRST_ORDER = {
    "jvp": lambda f: lambda x, y: jax.jvp(f, (x, y), (x * 2, y + 1)),
    "grad": grad,
    "grad of one": lambda f: jax.grad(total(f), 1),
    "jit of grad": lambda f: jax.jit(grad(f)),
    "grad of jit": lambda f: grad(jax.jit(f)),
    "jacfwd": jax.jacfwd,
    "jacrev": lambda f: jax.jacrev(f, 1),
    "vmap of grad": lambda f: jax.vmap(grad(f), (0, None)),
    "grad of vmap": lambda f: grad(jax.vmap(f, (0, None))),
    "scan": lambda f: grad(lambda x, y: lax.scan(lambda x, _: (f(x, y), None), x, length=3)[0]),
    "cond": lambda f: grad(lambda x, y: lax.cond(y[0] < 9, f, lambda x, y: x, x, y)),
    "remat": lambda f: grad(jax.checkpoint(f)),
    "linearize": lambda f: lambda x, y: jax.linearize(f, x, y)[1](x, y),
}
SECOND_ORDER = {
    "hessian": lambda f: jax.hessian(total(f), (0, 1)),
    "reverse twice": lambda f: jax.jit(jax.jacrev(jax.jacrev(total(f), 1))),
    "forward twice": lambda f: jax.jacfwd(jax.jacfwd(total(f))),
    "reverse of forward": lambda f: jax.jacrev(jax.jacfwd(total(f), 1), (0, 1)),
}
RULES = {
    "opaque": {"jvp": opaque_jvp, "vjp": opaque_vjp},
    "plain": {"jvp": plain_jvp, "vjp": plain_vjp},
    "plain jvp": {"jvp": plain_jvp},
    "plain vjp": {"vjp": plain_vjp},
}


def agree(transform, ours, theirs, *args):
    actual, expected = (jax.tree.leaves(transform(f)(*args)) for f in (ours, theirs))
    for a, b in zip(actual, expected, strict=True):
        assert a.dtype == b.dtype
        close(a, b, 1e-4)


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("name", FIRST_ORDER)
def test_first_order(name, rules):
    agree(FIRST_ORDER[name], js.with_derivatives(value, **RULES[rules]), reference, random(2, 3), random(3))


@pytest.mark.parametrize("rules", ["plain", "plain jvp", "plain vjp"])
@pytest.mark.parametrize("name", SECOND_ORDER)
def test_second_order(name, rules):
    agree(SECOND_ORDER[name], js.with_derivatives(value, **RULES[rules]), reference, random(2, 3), random(3))


def test_rules_that_call_the_function_give_every_order():
    exp = js.with_derivatives(opaque(np.exp), lambda p, t: exp(*p) * t[0], lambda p, ct: (exp(*p) * ct,))
    close(jax.grad(jax.jacfwd(jax.grad(jax.grad(lambda x: exp(2 * x)))))(0.5), 16 * np.e, 1e-4)


def test_missing_rules_say_how_to_add_them():
    x = random(3)
    with pytest.raises(js.DerivativeError, match=r"(?s)no JVP or VJP rule.*with_derivatives\(f, jvp="):
        jax.grad(total(value))(x, x)
    with pytest.raises(js.DerivativeError, match="needs the transpose.*vjp="):
        jax.grad(total(js.with_derivatives(value, jvp=opaque_jvp)))(x, x)
    only_vjp = js.with_derivatives(value, vjp=opaque_vjp)
    agree(grad, only_vjp, reference, x, x)
    with pytest.raises(js.DerivativeError, match="needs a jvp rule.*jvp="):
        jax.jacfwd(only_vjp)(x, x)
    with pytest.raises(js.DerivativeError, match="higher derivative"):
        jax.hessian(total(js.with_derivatives(value, **RULES["opaque"])))(x, x)


def test_wrong_rules():
    x = random(3)
    with pytest.raises(TypeError, match="vjp rule .* must return the structure"):
        grad(js.with_derivatives(value, vjp=lambda p, ct: (ct,)))(x, x)
    with pytest.raises(ValueError, match=r"must return the shape \(3,\) as value 1, but returned \(2,\)"):
        grad(js.with_derivatives(value, vjp=lambda p, ct: (ct, ct[:2])))(x, x)
    with pytest.raises(TypeError, match="returned nothing"):
        jax.grad(js.with_derivatives(opaque(np.sin), vjp=lambda p, ct: None))(1.0)
    with pytest.raises(TypeError, match="needs a jvp rule, a vjp rule or both"):
        js.with_derivatives(value)


def test_integers_pytrees_keywords_and_captured_tracers():
    def ours(x, weight):
        def f(tree, index, scale):
            picked = js.pure_callback(lambda x, i: x[i], tree["x"][0], tree["x"], index)
            return picked * scale * weight, index + 1

        def vjp(primals, cotangent, scale):
            return {"x": jnp.zeros(3).at[primals[1]].set(cotangent[0] * scale * weight)}, None

        jvp = lambda p, t, scale: (t[0]["x"][p[1]] * scale * weight, None)
        return jax.grad(lambda x: js.with_derivatives(f, jvp, vjp)({"x": x}, 1, scale=2.0)[0])(x)

    assert jax.jit(ours)(random(3), 5.0).tolist() == [0, 10, 0]


def test_integer_results_need_no_rule():
    argmax = js.host_op(np.argmax, "(n)->()", out_dtypes=np.int32)
    assert jax.grad(lambda x: x[argmax(x)])(jnp.array([1.0, 3.0, 2.0])).tolist() == [0, 1, 0]


@pytest.mark.parametrize("how", ["shard_map", "automatic", "explicit"])
@pytest.mark.parametrize("rules", ["with_derivatives", "custom_vjp", "custom_jvp"])
def test_gradients_on_several_devices(how, rules):
    call = lambda x, y: js.pure_callback(lambda x, y: np.sin(x) * y, x, x, y) if how == "shard_map" else value(x, y)
    if rules == "with_derivatives":
        f = js.with_derivatives(call, **RULES["opaque"])
    elif rules == "custom_jvp":
        f = jax.custom_jvp(call)
        f.defjvp(lambda p, t: (f(*p), plain_jvp(p, t)))
    else:
        same_shapes = jax.custom_vjp(call)
        same_shapes.defvjp(lambda x, y: (call(x, y), (x, y)), opaque_vjp)
        f = lambda x, y: same_shapes(x, y + 0 * x)
    grid = mesh(4, explicit=how == "explicit")
    if how == "shard_map":
        mapped = jax.shard_map(f, mesh=grid, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    else:
        mapped = f
    with jax.set_mesh(grid):
        agree(lambda f: jax.jit(grad(f)), mapped, reference, sharded(random(8, 3), grid, "x"), jnp.asarray(random(3)))


cumsum = js.linear(
    opaque(lambda x: np.cumsum(x, -1), "(n)->(n)"), opaque(lambda x: np.cumsum(x[..., ::-1], -1)[..., ::-1], "(n)->(n)")
)


@pytest.mark.parametrize("name", [*FIRST_ORDER, *SECOND_ORDER])
def test_linear(name):
    transform = {**FIRST_ORDER, **SECOND_ORDER}[name]
    around = lambda f: lambda x, y: jnp.sin(f(x * y))
    agree(transform, around(cumsum), around(lambda x: jnp.cumsum(x, -1)), random(2, 3), random(3))


def test_linear_transposes_and_serves_as_a_rule():
    x = random(4)
    close(jax.linear_transpose(cumsum, x)(x)[0], np.cumsum(x[::-1])[::-1])
    f = js.with_derivatives(opaque(lambda x: np.cumsum(x * x), "(n)->(n)"), jvp=lambda p, t: cumsum(2 * p[0] * t[0]))
    agree(jax.jacrev, f, lambda x: jnp.cumsum(x * x), x)


def test_linear_with_captured_tracers_and_several_operands():
    matvec = opaque(lambda a, x: a @ x, "(m,n),(n)->(m)")

    @jax.jit
    def ours(a, x, y):
        return js.linear(lambda x, y: matvec(a, x) - y, lambda ct: (matvec(a.T, ct), -ct))(x, y)

    transform = lambda f: jax.grad(lambda *args: (f(*args) ** 2).sum(), (1, 2))
    agree(transform, ours, lambda a, x, y: a @ x - y, random(2, 3), random(3), random(2))


def test_linear_map_that_is_its_own_transpose():
    fft = js.linear(opaque(np.fft.fft, "(n)->(n)"), lambda ct: fft(ct))
    transform = lambda f: jax.jacrev(jax.grad(lambda x: jnp.abs(f(x * (1 + 2j)) ** 2).sum()))
    agree(transform, fft, jnp.fft.fft, random(4))


def test_rules_around_a_buffer_program():
    def cleared(x):
        js.thunks.jit(lambda x: js.thunks.memzero(x.at[:1]))(ref := jax.new_ref(x))
        return jax.freeze(ref)

    x, expected = jnp.arange(1.0, 4.0), np.array([0.0, 2.0, 3.0])
    for function in [
        js.with_derivatives(cleared, jvp=lambda _, t: t[0].at[0].set(0)),
        js.with_derivatives(cleared, vjp=lambda _, ct: cleared(ct)),
        js.linear(cleared, cleared),
    ]:
        close(jax.jit(function)(x), expected)
        close(jax.jit(jax.vmap(function))(x[None])[0], expected)
        close(jax.jit(jax.grad(lambda x: (function(x) ** 2).sum()))(x), 2 * expected)  # noqa: B023


def test_rules_around_refs_from_outside():
    weight, count = jax.new_ref(jnp.float32(3)), jax.new_ref(jnp.float32(0))

    def scaled(x):
        count[...] += 1
        return weight[...] * x

    function = js.with_derivatives(scaled, vjp=lambda _, cotangent: (5 * cotangent,))
    assert jax.jit(function)(2.0) == 6
    assert jax.jit(jax.value_and_grad(function))(2.0) == (6, 5)
    assert count[...] == 2
    passed = js.with_derivatives(lambda ref, x: ref[...] * x, jvp=lambda _, tangents: tangents[1])
    assert jax.jit(passed)(weight, 2.0) == 6


@pytest.mark.parametrize("differentiate", [jax.grad, lambda f: lambda a: jax.jvp(f, (a,), (a,))[1]])
@pytest.mark.parametrize("use", ["read", "written", "passed"])
def test_a_derivative_through_a_ref_is_refused(use, differentiate):
    with_rule = lambda f: js.with_derivatives(f, jvp=lambda _, tangents: tangents[-1])

    def function(a):
        ref = jax.new_ref(a if use != "written" else 0.0)
        if use == "written":
            return with_rule(lambda x: ref.set(x) or x)(a) + ref[...]
        return with_rule(lambda x: ref[...] + x)(a) if use == "read" else with_rule(lambda r, x: r[...] + x)(ref, a)

    assert jax.jit(function)(2.0) == 4
    with pytest.raises(js.DerivativeError, match="uses a ref that JAX is differentiating"):
        jax.jit(differentiate(function))(2.0)


def test_a_counter_of_integers_is_no_obstacle():
    def function(a):
        calls = jax.new_ref(0)
        return js.with_derivatives(lambda x: calls.set(calls[...] + 1) or x, jvp=lambda _, t: 3 * t[0])(a) * calls[...]

    assert jax.jit(jax.grad(function))(2.0) == 3


def test_an_eager_function_may_branch_on_its_values():
    function = js.with_derivatives(lambda x: x if x > 0 else -x, jvp=lambda _, tangents: 7 * tangents[0])
    assert jax.value_and_grad(function)(-2.0) == (2, 7)


@pytest.mark.parametrize("mode", ["jvp", "vjp"])
def test_a_rule_can_take_the_result(mode):
    calls = []
    exp = opaque(lambda x: calls.append(x) or np.exp(x))
    rules = {"jvp": lambda _, tangents, result: result * tangents[0], "vjp": lambda _, ct, *, result: result * ct}
    f = js.with_derivatives(exp, **{mode: rules[mode]})
    close(jax.jit(jax.value_and_grad(f))(0.5), [np.exp(0.5)] * 2)
    assert len(calls) == 1
    close(jax.grad(jax.jacfwd(f))(0.5), np.exp(0.5))


def test_a_keyword_named_result_still_reaches_the_rule():
    f = js.with_derivatives(lambda x, result=3: result * x, jvp=lambda _, tangents, result=3: result * tangents[0])
    assert (jax.grad(f)(5.0), jax.grad(f)(5.0, result=2)) == (3, 2)
    f = js.with_derivatives(lambda x, result: result * x, jvp=lambda _, tangents, result: result * tangents[0])
    assert jax.grad(f)(5.0, result=2) == 2


@pytest.mark.parametrize("barred", [1, [-1]])
def test_an_operand_with_no_derivative(barred):
    f = js.with_derivatives(value, vjp=lambda p, ct: (jnp.cos(p[0]) * p[1] * ct, None), no_derivative=barred)
    x, y = random(3), random(3, seed=1)
    for wrap in (lambda f: f, jax.jit, jax.vmap, jax.checkpoint):
        close(jax.grad(total(wrap(f)))(x, y), jax.grad(total(reference))(x, y))
        for transform in (jax.grad, jax.jacfwd):
            with pytest.raises(js.DerivativeError, match="operand -?1, which is listed in no_derivative"):
                transform(total(wrap(f)), 1)(x, y)
    close(jax.grad(lambda x: f(x, lax.stop_gradient(x)))(0.5), 0.5 * np.cos(0.5))
    with pytest.raises(TypeError, match="no_derivative=.*2 positional operands"):
        js.with_derivatives(value, jvp=plain_jvp, no_derivative=2)(x, y)
