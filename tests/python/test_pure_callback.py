import collections
import gc
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close, f32, fails, random, run_python

import jaxsplice as js

I32 = jax.ShapeDtypeStruct((), np.int32)
Pair = collections.namedtuple("Pair", "a b")
Other = collections.namedtuple("Other", "b a")


@pytest.fixture(params=["eager", "jit"])
def call(request):
    def eager(fn, declared, *args, **kwargs):
        return js.pure_callback(fn, declared, *args, **kwargs)

    def jitted(fn, declared, *args, **kwargs):
        return jax.block_until_ready(jax.jit(lambda a, k: eager(fn, declared, *a, **k))(args, kwargs))

    return eager if request.param == "eager" else jitted


def test_pytrees_and_keywords(call):
    def fn(tree, nothing, *, scale):
        assert nothing is None
        assert type(tree["a"]) is type(scale) is np.ndarray
        return {"sum": (tree["a"] + tree["b"][0]) * scale, "rest": [np.int32(7), None]}

    x = random(3)
    result = call(fn, {"sum": f32(3), "rest": [I32, None]}, {"a": x, "b": (x,)}, None, scale=2.0)
    close(result["sum"], 4 * x)
    assert result["rest"] == [7, None]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.T,
        lambda x: x[::-1, ::2].repeat(2, 1),
        lambda x: np.broadcast_to(x[0], (4, 4)),
        lambda x: x.astype(">f4"),
        lambda x: x.astype("f8"),
        lambda x: x.astype("f8").T,
        lambda x: jnp.asarray(x) * 2,
        lambda x: np.ma.masked_array(x),
    ],
)
def test_results_in_any_layout(call, make):
    x = random(4, 4)
    close(call(make, x, x), np.asarray(make(x)))


def test_scalars_and_empty_arrays(call):
    assert call(lambda: (1.5, 2, np.float32(3)), (f32(), I32, f32())) == (1.5, 2, 3)
    assert call(lambda x: x.T, f32(3, 0), np.ones((0, 3), "f4")).shape == (3, 0)


def test_many_leaves(call):
    xs = [np.float32(i) for i in range(300)]
    assert call(lambda xs: xs[::-1], xs, xs) == xs[::-1]


@pytest.mark.parametrize(
    ("declared", "returned"),
    [((I32, I32), [1, 2]), ([I32, I32], Pair(1, 2)), (Pair(I32, I32), (1, 2)), ((I32,), 1), (I32, (1,))],
)
def test_sequences_stand_for_each_other(call, declared, returned):
    result = call(lambda: returned, declared)
    assert jax.tree.structure(result) == jax.tree.structure(declared)
    assert jax.tree.leaves(result) == jax.tree.leaves(returned)


@pytest.mark.parametrize(
    ("declared", "returned", "message"),
    [
        ({"a": I32, "b": I32}, {"x": 1, "y": 2}, "{'a': array, 'b': array}, but returned {'x': array, 'y': array}"),
        (Pair(I32, I32), Other(1, 2), "Pair.* but returned .*Other"),
        ((I32, I32), 1, r"declared to return \(array, array\), but returned array"),
        (I32, None, "but returned None"),
        (f32(3), np.ones(4, "f4"), r"declared with shape \(3,\), but has shape \(4,\)"),
        ({"a": f32(3)}, {"a": np.ones((1, 3), "f4")}, r"the result\['a'\] of .* has shape \(1, 3\)"),
        (f32(3), np.ones(3, "i4"), "declared as float32, but is int32"),
        (f32(), "text", "declared as float32, but is <U4"),
        (f32(), 1j, "but is complex128"),
        (I32, np.int64(2**40 + 7), "1099511627783, which does not fit in int32"),
        (I32, 2**70, "declared as int32"),
        (f32(2), np.array([1, 1e300]), r"1e\+300, which does not fit in float32"),
    ],
)
def test_wrong_results(call, declared, returned, message):
    with fails(message):
        call(lambda: returned, declared)


def test_other_dicts_match_by_key(call):
    assert call(lambda: [collections.OrderedDict(b=1, a=2)], [{"a": I32, "b": I32}]) == [{"a": 2, "b": 1}]


def test_exception_is_reported_whole(call):
    def culprit(x):
        raise KeyError("no such thing \udcff")

    with fails("(?s)culprit failed with KeyError: 'no such thing.*Traceback.*in culprit"):
        call(culprit, f32(), 1.0)
    assert isinstance(js.last_error(), KeyError)


def test_bad_arguments():
    with pytest.raises(TypeError, match="must be callable"):
        js.pure_callback(3, f32())
    with pytest.raises(TypeError, match="needs things with a shape and a dtype"):
        js.pure_callback(np.sin, (3,), 1.0)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        js.pure_callback(np.sin, np.ones(3), 1.0)
    with pytest.raises(TypeError, match=r"argument\['mode'\] of sin must be an array.*functools.partial"):
        js.pure_callback(np.sin, f32(), mode="text")
    with pytest.raises(ValueError, match="vmap_method must be"):
        js.pure_callback(np.sin, f32(), 1.0, vmap_method="fast")


def test_arguments_are_the_callables_own():
    kept = []

    def keep(x):
        kept.append(x[1:])
        x[0] = -1
        return np.float32(1)

    start = jnp.zeros(3)
    end = jax.lax.fori_loop(0, 4, lambda _, x: x + js.pure_callback(keep, f32(), x), start)
    assert [x.tolist() for x in kept] == [[i, i] for i in range(4)]
    assert (start.tolist(), end.tolist()) == ([0] * 3, [4] * 3)


def test_result_is_copied(call):
    reused = np.zeros(64, "f4")
    result = call(lambda: reused, reused)
    reused += 1
    assert not result.any()


def test_unused_call_is_removed():
    assert jax.jit(lambda x: (js.pure_callback(pytest.fail, x, x), x)[1])(1.0) == 1


def test_closures_of_one_code_stay_apart():
    functions = [jax.jit(lambda x, i=i: js.pure_callback(lambda x: x + i, x, x)) for i in range(3)]
    assert [f(1.0) for f in functions * 2] == [1, 2, 3] * 2


@pytest.mark.parametrize("method", ["sequential", "sequential_unrolled", "expand_dims", "broadcast_all"])
def test_vmap_methods_match_jax(method):
    def run(callback):
        seen = []

        def fn(a, b):
            seen.append((a.shape, b.shape))
            return np.asarray(a) - np.asarray(b)

        inner = jax.vmap(lambda a, b: callback(fn, f32(2), a, b, vmap_method=method), (1, None))
        return jax.vmap(inner, (None, 0))(random(2, 3), random(4, 2)).tolist(), seen

    assert run(js.pure_callback) == run(jax.pure_callback)


def test_vmap_needs_a_method():
    with pytest.raises(NotImplementedError, match="vmap_method="):
        jax.vmap(lambda x: js.pure_callback(np.sin, x, x))(jnp.ones(3))
    legacy = jax.vmap(lambda a, b: js.pure_callback(np.add, a, a, b, vmap_method="legacy_vectorized"), (0, None))
    assert legacy(jnp.ones(3), 2.0).tolist() == [3] * 3


def test_subnormals_survive(call):
    def fn(x):
        return np.int32((np.float32(1e-40) * np.float32(1)).view("i4"))

    for x in (1.0, random(300, 300)):
        assert call(fn, I32, x) == np.float32(1e-40).view("i4") != 0


def test_x64_context_reaches_the_callback(x64):
    def fn(x):
        assert x.dtype == np.float64
        return jnp.asarray(x)[0, 0] + 1e-12

    function = jax.jit(lambda x: js.pure_callback(fn, x[0, 0], x @ x))
    assert function(np.eye(200)) == 1 + 1e-12


def test_callable_lives_as_long_as_its_executable():
    class Callable:
        def __call__(self, x):
            return x + 1

    def compile_one():
        fn = Callable()
        return weakref.ref(fn), jax.jit(lambda x: js.pure_callback(fn, x, x)).lower(1.0).compile()

    watch, compiled = compile_one()
    gc.collect()
    assert compiled(1.0) == 2
    del compiled
    gc.collect()
    assert watch() is None


def test_the_last_reference_may_go_on_a_thread_of_xla():
    """The executable is dropped while it still runs, so that XLA frees it without holding the GIL."""
    release, freed = threading.Event(), threading.Event()

    class Callable:
        def __call__(self, x):
            release.wait(60)
            return x

        def __del__(self):
            freed.set()

    def start(fn, x):
        return jax.jit(lambda x: js.pure_callback(fn, x, x @ x)).lower(x).compile()(x)

    result = start(Callable(), jnp.eye(300))
    gc.collect()
    assert not freed.is_set()
    release.set()
    assert result.sum() == 300
    assert any(gc.collect() >= 0 and freed.wait(0.1) for _ in range(100))


def test_eager_closures_are_released():
    watches = []
    for i in range(10_000):

        def fn(x, i=i):
            return x + i

        watches.append(weakref.ref(fn))
        result = js.pure_callback(fn, f32(), 1.0)
    assert result == 10_000
    assert sum(watch() is not None for watch in watches) <= 1


def test_many_threads_at_once():
    function = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, x: js.pure_callback(lambda x: x + 1, x, x), x))
    results = {}

    def work(i):
        results[i] = [float(function(np.full(2000, i, "f4"))[-1]) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {i: [i + 50] * 10 for i in range(8)}


def test_nested_jax_does_not_deadlock():
    code = """
        weights = jnp.eye(300)
        inner = jax.jit(lambda x: js.pure_callback(np.negative, x, -x) @ weights)
        outer = jax.jit(lambda x: js.pure_callback(inner, x, x @ x))
        results = [outer(jnp.eye(300) * i) for i in range(60)]
        print([int(result[0, 0]) for result in results] == [i * i for i in range(60)])
    """
    assert run_python(code, timeout=90) == "True\n"


def test_exit_with_calls_pending_is_clean():
    code = """
        import time
        function = jax.jit(lambda x: js.pure_callback(lambda x: (time.sleep(0.2), x)[1], x, x @ x))
        results = [function(jnp.eye(300)) for _ in range(20)]
        print("dispatched")
    """
    assert run_python(code, timeout=90) == "dispatched\n"


def test_compilation_cache_hits_and_calls_this_process(tmp_path):
    code = """
        jax.config.update("jax_compilation_cache_dir", sys.argv[1])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        offset = int(sys.argv[2])
        result = jax.jit(lambda x: js.pure_callback(lambda x: x + offset, x, x))(np.float32(1))
        print(result, "/jax/compilation_cache/cache_hits" in events)
    """
    assert run_python(code, tmp_path, 1) == "2.0 False\n"
    assert run_python(code, tmp_path, 5) == "6.0 True\n"
