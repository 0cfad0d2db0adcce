"""The cache of generated text, by program. A stale hit would be a wrong answer."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters import mlir
from pass_support import compile_fused, watching
from support import close, f32, random, run_python

import jaxsplice as js
from jaxsplice._compiler import caching, pipeline, target, tuning
from jaxsplice._compiler.ir.fingerprint import fingerprint

TABLE = random(2000)


def under(setting, function):
    with setting:
        return lowered(function)


def lowered(function, size=40):
    return compile_fused(lambda x, y: function(x, y), f32(size), f32(size)).lowered


def of_another_library(rule):
    """Each call gives a primitive of the same name and parameters, which differ only in how they are lowered."""
    primitive = jax.extend.core.Primitive("foreign")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(rule, multiple_results=False))
    return lambda x, y: primitive.bind(x)


def look_up(table):
    return lambda x, y: jax.jit(lambda x: jnp.asarray(table)[x.astype(int)])(x)


def draw(x, y):
    return jax.random.normal(jax.random.key(0), x.shape) + x


def scan(**options):
    return lambda x, y: lax.scan(lambda c, x: (c * 0.5 + x, c), 0.0, x, **options)[1]


def nan(payload):
    return np.uint32(0x7FC00000 + payload).view(np.float32)


NEAR_TWINS = [
    *(
        lambda x, y, c=c: jnp.where(x > y, x, c)
        for c in (0.0, -0.0, 1.0, np.nextafter(np.float32(1), 2), nan(0), nan(1))
    ),
    *(lambda x, y: x - y, lambda x, y: x - x, lambda x, y: (x + 1, y * y)),
    *(lambda x, y, k=k: jnp.roll(x, k) for k in (1, 2)),
    *(lambda x, y, m=m: x.at[y.astype(int)].get(mode=m) for m in ("clip", "fill")),
    *(lambda x, y, m=m: getattr(x.at[y.astype(int)], m)(y) for m in ("set", "add", "min")),
    *(lambda x, y, t=t: x.astype(t) for t in (jnp.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e4m3fnuz)),
    *(lambda x, y, axis=axis: x[:36].reshape(6, 6).sum(axis) for axis in (0, 1)),
    *map(look_up, (TABLE, np.where(np.arange(2000) == 1234, np.float32(0), TABLE))),
    *map(of_another_library, (jnp.sin, jnp.cos)),
    *(scan(), scan(reverse=True)),
]


def test_programs_that_differ_in_one_thing_have_different_keys():
    programs = [
        *map(lowered, NEAR_TWINS),
        lowered(NEAR_TWINS[0], 41),
        *(under(jax.threefry_partitionable(flag), draw) for flag in (False, True)),
        under(jax.enable_x64(), draw),
        under(jax.default_prng_impl("rbg"), draw),
    ]
    assert len(set(map(fingerprint, programs))) == len(programs)
    assert list(map(fingerprint, map(lowered, NEAR_TWINS))) == list(map(fingerprint, programs[: len(NEAR_TWINS)]))


def test_a_value_of_an_unknown_type_is_not_passed_over():
    with pytest.raises(TypeError):
        fingerprint(dataclasses.replace(lowered(jnp.add), name=object()))


@pytest.fixture
def generations(monkeypatch, tmp_path):
    """Turns the cache on, which the verifier keeps off, and gives a list with an item for each run of the passes."""
    monkeypatch.delenv("JAXSPLICE_VERIFY")
    monkeypatch.setenv("JAXSPLICE_CACHE_DIR", str(tmp_path))
    with watching(pipeline, "_for_cpu") as calls:
        yield calls


def test_the_key_covers_the_cpu_the_figures_and_the_versions(generations, monkeypatch):
    program = lowered(scan())
    texts = [str(pipeline.compile_program(program, cpu)) for cpu in (target.AVX2, target.AVX2)]
    assert len(generations) == 1 and texts[0] == texts[1]
    pipeline.compile_program(program, target.AVX512)
    pipeline.compile_program(program, target.standalone(target.AVX2))
    monkeypatch.setattr(tuning, "SHORT_AXIS", 5)
    pipeline.compile_program(program, target.AVX2)
    monkeypatch.setattr(caching, "_VERSIONS", ())
    pipeline.compile_program(program, target.AVX2)
    assert len(generations) == 5


def test_a_hit_gets_its_own_callbacks_kernels_and_large_arrays(generations, lib):
    def make(first, second, scale, data):
        call = lambda function, x: jax.pure_callback(function, x, x)
        return js.fuse(lambda x: lib.center(call(second, call(first, x) + data), scale=scale))

    x = random(2000)
    for first, second, scale, data in (np.sin, np.abs, 1.0, TABLE), (np.abs, np.cos, 3.0, -TABLE):
        inner = second(first(x) + data)
        close(make(lambda x, f=first: f(x), lambda x, f=second: f(x), scale, data)(x), (inner - inner.mean()) * scale)
    assert len(generations) == 1


def test_a_damaged_entry_is_made_again_and_the_size_is_bounded(generations, tmp_path, monkeypatch):
    program = lowered(scan())
    (entry,) = tmp_path.rglob("*.kernel")
    entry.write_bytes(entry.read_bytes().replace(b"0", b"1"))
    pipeline.compile_program(program, target.AVX2)
    assert len(generations) == 2
    monkeypatch.setenv("JAXSPLICE_CACHE_MB", "0.001")
    pipeline.compile_program(program, target.AVX512)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.kernel")) <= 1049


def test_a_second_process_runs_no_pass_and_uses_jaxs_cache_too(tmp_path):
    code = """
        jax.config.update("jax_compilation_cache_dir", sys.argv[1])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        if sys.argv[2] == "again":
            js._compiler.pipeline._for_cpu = None
            jax.monitoring.register_event_listener(lambda event: "cache_hits" in event and print("hit"))
        js.enable()
        print(jax.jit(lambda x: jax.lax.fori_loop(0, 10**6, lambda _, x: jnp.cos(x), x))(1.0).item())
    """
    settings = lambda seed: {"JAXSPLICE_VERIFY": "", "JAXSPLICE_CACHE_DIR": tmp_path, "PYTHONHASHSEED": seed}
    first = run_python(code, tmp_path / "jax", "first", env=settings(1))
    assert run_python(code, tmp_path / "jax", "again", env=settings(2)) == f"hit\n{first}"
