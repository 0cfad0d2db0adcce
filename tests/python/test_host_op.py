"""host_op, and callbacks by name."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from support import ROOT, close, f32, fails, mesh, random, run_python, sharded

import jaxsplice as js
from jaxsplice._call.registration import register

CHECKS = [jax.export.DisabledSafetyCheck.custom_call("jaxsplice.module")]


@pytest.fixture
def solve():
    def fn(a, b):
        operation.calls.append((a.shape, b.shape))
        return np.linalg.solve(a, b[..., None])[..., 0]

    operation = js.host_op(fn, "(n,n),(n)->(n)", vectorize=False)
    operation.calls = []
    return operation


def matrices(*batch):
    return random(*batch, 3, 3) + 5 * np.eye(3, dtype="f4")


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_nested_vmap_is_one_call_with_nothing_broadcast(solve, transform):
    a, b = matrices(4), random(3, 5)
    result = transform(jax.vmap(jax.vmap(solve, (None, 1)), (0, None)))(a, b)
    close(result, np.linalg.solve(a, b).transpose(0, 2, 1))
    assert solve.calls == [((4, 1, 3, 3), (5, 3))]


@pytest.mark.parametrize("explicit", [False, True])
def test_shards_run_where_they_are(solve, explicit):
    grid = mesh(2, 2, explicit=explicit)
    a, b = matrices(), sharded(random(8, 3), grid, "x")
    with jax.set_mesh(grid):
        result = jax.jit(solve)(a, b).block_until_ready()
    close(result, np.linalg.solve(a, random(8, 3).T).T)
    assert result.sharding.is_equivalent_to(b.sharding, 2)
    assert solve.calls == [((1, 3, 3), (4, 3))] * 4


def test_result_dtypes():
    for dtype in (jnp.float16, jnp.float32):
        result = jax.jit(js.host_op(scipy.special.jv, "(),()->()"))(0.5, jnp.ones(3, dtype))
        assert result.dtype == dtype
        close(result, np.full(3, scipy.special.jv(0.5, 1)), 1e-3)
    values, vectors = js.host_op(np.linalg.eig, "(n,n)->(n),(n,n)", out_dtypes="c8")(np.float32([[0, 1], [-1, 0]]))
    assert (values.tolist(), vectors.dtype) == ([1j, -1j], np.complex64)
    assert (
        js.host_op(np.argmax, "(n)->()", out_dtypes=np.int32)(random(2, 9), axis=-1).tolist()
        == random(2, 9).argmax(-1).tolist()
    )
    with fails("but is int64.*out_dtypes="):
        js.host_op(np.argmax, "(n)->()")(random(9))


def test_keyword_dimensions():
    x = random(2, 5)
    close(js.host_op(lambda x, k: x[..., :k], "(n)->(k)")(x, k=3), x[:, :3])
    close(js.host_op(lambda x: x[..., 1:], "(n)->(k)")(x, k=4), x[:, 1:])


def test_mistakes(solve):
    with fails(r"declared with shape \(2,\), but has shape \(\)"):
        jax.jit(js.host_op(np.sum, "(n)->()", vectorize=False))(random(2, 3)).block_until_ready()
    with pytest.raises(ValueError, match="n is both 3 and 2"):
        solve(matrices(), random(2))
    with pytest.raises(ValueError, match="cannot read the signature"):
        js.host_op(np.sum, "n->")
    with pytest.raises(TypeError, match="keyword axis of sum is traced"):
        jax.jit(lambda axis: js.host_op(np.sum, "(n)->()")(random(2), axis=axis))(0)


def test_named_callback_runs_in_another_process(tmp_path):
    fn = js.register_callback("tests.scale", lambda tree, key: {"y": [tree[1] * 2]})
    function = jax.jit(lambda x: js.pure_callback(fn, {"y": [x]}, (None, x), key=jax.random.key(0))["y"][0])
    assert "callback tests.scale(" in js.describe(function, f32(2))
    assert function(jnp.ones(2)).tolist() == [2, 2]
    exported = jax.export.export(function, disabled_checks=CHECKS)(f32(*jax.export.symbolic_shape("n")))
    (tmp_path / "saved").write_bytes(exported.serialize())
    code = """
        js.register_callback("unrelated", print)
        call = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read())).call
        try:
            call(jnp.ones(3))
        except jax.errors.JaxRuntimeError as error:
            print("register_callback('tests.scale', fn)" in str(error))
        js.register_callback("tests.scale", lambda tree, key: {"y": [tree[1] * 3 + (key != jax.random.key(0))]})
        print(call(jnp.ones(3)))
    """
    assert run_python(code, tmp_path / "saved") == "True\n[3. 3. 3.]\n"


def test_golden_named_callback():
    js.register_callback("golden", lambda pair, scale: {"sum": [(pair[0] + pair[1]) * scale, None]})
    register()
    module = (ROOT / "tests/golden/v1/named.module").read_bytes()
    counts = {"num_aliased_outputs": np.int64(0), "num_scratch": np.int64(0)}
    x = np.float32([1, 2])
    assert jax.ffi.ffi_call("jaxsplice.module", f32(2))(x, x, np.int32(3), module=module, **counts).tolist() == [6, 12]


def test_registering_again_leaves_compiled_programs_alone():
    def make(offset):
        fn = js.register_callback("tests.offset", lambda x: x + offset)
        return jax.jit(lambda x: js.pure_callback(fn, x, x))

    compiled, traced = make(1), make(2)
    assert compiled(0.0) == 1
    assert (make(3)(0.0), traced(0.0), compiled(0.0)) == (3, 2, 1)


def test_export_names_what_stops_it():
    with pytest.raises(js.UnsupportedError, match="cannot export the callback cos.*register_callback"):
        jax.export.export(jax.jit(lambda x: js.pure_callback(np.cos, x, x)), disabled_checks=CHECKS)(f32())
    point = collections.namedtuple("Point", "x")
    first = js.register_callback("tests.first", lambda p: p.x)
    function = jax.jit(lambda x: js.pure_callback(first, x, point(x)))
    assert function(4.0) == 4
    with pytest.raises(js.UnsupportedError, match="tests.first.*Point"):
        jax.export.export(function, disabled_checks=CHECKS)(f32())
