"""Grids, blocks and refs. Pallas's interpreter is the oracle."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from pallas_support import independent_steps, masked_load, masked_store
from support import ROOT, close, f32, fails, mesh, only_xla, random

import jaxsplice as js
from jaxsplice._compiler.lowering.registry import RULES

sys.path.append(str(ROOT / "benchmarks"))
import pallas_workloads as workloads

compiled = js.pallas.pallas_call
interpreted = functools.partial(pl.pallas_call, interpret=True)
Spec = pl.BlockSpec


def agree(program, *args):
    """`program(call, *args)` uses `call` in place of pallas_call."""
    for ours, theirs in zip(*(jax.tree.leaves(program(call, *args)) for call in (compiled, interpreted)), strict=True):
        close(ours, theirs, 1e-4)


def source_of(capsys, program, *args):
    jax.jit(functools.partial(program, functools.partial(compiled, debug=True))).lower(*args)
    return capsys.readouterr().out


def double(x_ref, o_ref):
    o_ref[...] = 2 * x_ref[...]


@pytest.mark.parametrize(
    "workload",
    [
        workloads.rowwise("gelu", jax.nn.gelu, (21, 100)),
        workloads.rowwise("softmax", jax.nn.softmax, (300, 1000)),
        workloads.rowwise("layer_norm", workloads.layer_norm, (9, 33)),
        workloads.matmul(96, 200, 48, 48),
        workloads.causal_attention(2, 96, 24, 32),
        workloads.recurrence(3, 50, 20),
        workloads.mandelbrot(640, 5, 64),
    ],
    ids=lambda workload: workload.name,
)
def test_workloads(workload):
    arrays = [random(*shape, seed=i) for i, shape in enumerate(workload.shapes)]
    close(workload.tiled(compiled, *arrays), workload.plain(*arrays), 1e-4)


def ragged(call, x):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...] + pl.program_id(0) * pl.num_programs(1)

    spec = Spec((None, 4, 5), lambda i, j, k: (i, j, k))
    return call(kernel, f32(2, 6, 12), grid=(2, 2, 3), in_specs=[spec], out_specs=spec)(x.reshape(2, 6, 12))


def halo(call, x):
    def kernel(x_ref, o_ref):
        window = jnp.nan_to_num(x_ref[...])
        o_ref[...] = window[:-2] + window[2:]

    window = Spec((pl.Element(6, (1, 1)), pl.Element(12)), lambda i: (4 * i, 0))
    return call(kernel, f32(12, 12), grid=(3,), in_specs=[window], out_specs=Spec((4, 12), lambda i: (i, 0)))(x)


def revisited(call, x):
    def kernel(x_ref, o_ref):
        @pl.when(pl.program_id(0) == 0)
        def _():
            o_ref[...] = jnp.zeros_like(o_ref)

        o_ref[...] = o_ref[...] / 2 + x_ref[...].sum(0)

    specs = {"in_specs": [Spec((3, 5), lambda k, j: (k, j))], "out_specs": Spec((5,), lambda k, j: (j,))}
    return call(kernel, f32(12), grid=(("k", 4), ("j", 3)), **specs)(x)


def carried_scratch(call, x):
    def kernel(x_ref, o_ref, total_ref):
        pl.when(pl.program_id(0) == 0)(lambda: total_ref.__setitem__(..., jnp.zeros(12)))
        total_ref[...] += x_ref[...]
        o_ref[...] = total_ref[...]

    spec, scratch = Spec((None, 12), lambda i: (i, 0)), [pltpu.VMEM((12,), jnp.float32)]
    options = {"compiler_params": pltpu.CompilerParams(dimension_semantics=("arbitrary",)), "scratch_shapes": scratch}
    return call(kernel, f32(12, 12), grid=(12,), in_specs=[spec], out_specs=spec, **options)(x)


def prefetched(call, x):
    def kernel(rows_ref, x_ref, o_ref):
        o_ref[...] = x_ref[...] * rows_ref[pl.program_id(0)]

    specs = {"in_specs": [Spec((2, 12), lambda i, rows: (rows[i], 0))], "out_specs": Spec((2, 12), lambda i, _: (i, 0))}
    grid_spec = pltpu.PrefetchScalarGridSpec(1, grid=(3,), **specs)
    return call(kernel, f32(6, 12), grid_spec=grid_spec)(jnp.array([5, 0, 2]), x)


def dynamic_grid(call, x):
    spec = Spec((2, 12), lambda i: (i, 0))
    run = lambda n: call(double, x, grid=(n,), in_specs=[spec], out_specs=spec, input_output_aliases={0: 0})(x)
    return jax.jit(run)(4), jax.jit(run)(0)


def aliased(call, x):
    def kernel(x_ref, o_ref, other_ref):
        o_ref[...] = x_ref[...][::-1] + 1
        other_ref[...] = x_ref[...]

    spec = Spec((4, 12), lambda i: (i, 0))
    return call(kernel, [x, x], grid=(3,), in_specs=[spec], out_specs=[spec, spec], input_output_aliases={0: 0})(x), x


def written_input(call, x):
    def kernel(tree, out):
        tree["x"][0] = tree["x"][1]
        out["y"][...] = tree["x"][...] * tree["scale"][...]

    x = jnp.asarray(x)
    return call(kernel, {"y": x})({"x": x, "scale": jnp.float32(3)}), x


def indexed(call, x):
    def kernel(x_ref, i_ref, o_ref):
        i = i_ref[...]
        o_ref[...] = x_ref[...]
        kept = o_ref[1]
        o_ref[1:, :] = o_ref[:-1, :]
        o_ref[0] = kept
        o_ref[pl.ds(i_ref[0], 3), pl.ds(1, 4, 3)] += x_ref[::4, 2:10:2]
        o_ref[i, i[::-1]] = x_ref[i_ref[1], i]
        o_ref[i, :] += x_ref[:, i].T
        view = o_ref.at[2:8].at[:, pl.ds(i_ref[2], 4)]
        view[3] = view[-1] + jax.ref.swap(o_ref, (0, slice(4)), view[1])
        jax.ref.addupdate(o_ref, (slice(None), 5), o_ref[5])

        def scoped(ref):
            ref[...] = o_ref[:2, :3]
            o_ref[10:, 9:] = ref[...] * ref[1, 1]

        pl.run_scoped(scoped, pltpu.VMEM((2, 3), jnp.float32))

    return call(kernel, x)(x, jnp.array([7, 1, 4]))


def masked(call, x):
    def kernel(x_ref, o_ref):
        rows = pl.program_id(0) * 5 + jnp.arange(5)
        mask = (rows < 12)[:, None] & (jnp.arange(12) >= 0)
        block = masked_load(x_ref.at[pl.ds(pl.program_id(0) * 5, 5)], mask=mask, other=1.0)
        masked_store(o_ref.at[pl.ds(pl.program_id(0) * 5, 5)], block * block.sum(0), mask=mask)

    return call(kernel, x, grid=(3,))(x)


def transformed(call, x):
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.sin(x_ref[...]) * (pl.program_id(0) + 1)

    spec = Spec((3,), lambda i: (i,))
    rowwise = call(kernel, f32(12), grid=(4,), in_specs=[spec], out_specs=spec)
    plain = call(lambda x_ref, o_ref: o_ref.__setitem__(..., jnp.exp(x_ref[...])), x)
    return jax.vmap(jax.vmap(rowwise), 1)(x.reshape(3, 4, 12)), jax.jvp(plain, (x,), (2 * x,))


PROGRAMS = [ragged, halo, revisited, carried_scratch, prefetched, dynamic_grid, aliased, written_input, indexed, masked]


@pytest.mark.parametrize("program", [*PROGRAMS, transformed])
def test_matches_the_interpreter(program):
    agree(program, random(12, 12))


def test_named_grid_under_vmap():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...] + 10 * lax.axis_index("row") + lax.axis_index("column")

    spec = Spec((None, None), lambda i, j: (i, j))
    call = compiled(kernel, f32(2, 3), grid=(("row", 2), ("column", 3)), in_specs=[spec], out_specs=spec)
    assert jax.vmap(call)(jnp.zeros((4, 2, 3))).tolist() == [[[0, 1, 2], [10, 11, 12]]] * 4


def test_roll_and_debug_check():
    def kernel(x_ref, o_ref):
        pl.debug_check(x_ref[0, 0] >= 0, "negative")
        o_ref[...] = pltpu.roll(x_ref[...], x_ref[0, 1] + 8, 1, stride=2, stride_axis=0)

    x = np.arange(-1, 14, dtype="i4").reshape(3, 5)
    close(compiled(kernel, x)(x), [np.roll(row, 8 + 2 * i) for i, row in enumerate(x)])
    with pl.enable_debug_checks(True), fails("debug_check failed"):
        compiled(kernel, x)(x).block_until_ready()


def test_accumulating_into_one_element():
    def kernel(_, o_ref):
        jax.ref.addupdate(o_ref, jnp.full(5, 1), jnp.ones(5))

    assert compiled(kernel, f32(2), input_output_aliases={0: 0})(jnp.ones(2)).tolist() == [1, 6]


def test_reshaped_ref():
    def kernel(x_ref, o_ref):
        o_ref.reshape(6, 4)[...] = x_ref.reshape(3, 8).at[:, :4].reshape(6, 2)[...].repeat(2, 1)

    close(compiled(kernel, f32(24))(random(24)), random(24).reshape(3, 8)[:, :4].ravel().repeat(2))


@pytest.mark.parametrize(
    "access",
    [
        lambda x, o, i: o.__setitem__(pl.ds(i, 4), jnp.ones(4)),
        lambda x, o, i: o.__setitem__(slice(4), x[pl.ds(i, 4)]),
        lambda x, o, i: o.__setitem__(0, x[i + 3]),
        lambda x, o, i: o.__setitem__(slice(4), x[i + jnp.arange(4)]),
        lambda x, o, i: pltpu.store(o.at[pl.ds(i, 4)], jnp.ones(4), mask=jnp.arange(4) < 3),
    ],
)
def test_out_of_bounds_is_an_error_with_the_line(access):
    call = compiled(lambda x_ref, i_ref, o_ref: access(x_ref, o_ref, i_ref[...]) and None, f32(8))
    call(jnp.ones(8), 4).block_until_ready()
    for start in (6, 2**31 - 9, -100):
        with fails(rf"out of bounds for a ref of shape \(8,\).*{__file__}:{access.__code__.co_firstlineno}"):
            call(jnp.ones(8), start).block_until_ready()


def test_masked_lanes_are_never_touched():
    def kernel(x_ref, i_ref, o_ref):
        far = i_ref[...] * jnp.arange(4)
        masked_store(o_ref.at[far], masked_load(x_ref.at[far], mask=far == 0) + 1, mask=far == 0)

    assert compiled(kernel, f32(2), input_output_aliases={0: 0})(jnp.ones(2), 2**29).tolist() == [2, 1]


def test_mistakes():
    spec = Spec((4,), lambda i: (i + 1,))
    with fails(r"index map of args\[0\] chose a block outside its shape, \(8,\)"):
        compiled(double, f32(4), grid=(2,), in_specs=[spec])(jnp.ones(8)).block_until_ready()
    refused = lambda x_ref, o_ref: o_ref.__setitem__(..., only_xla(x_ref[...]))
    with pytest.raises(
        js.UnsupportedError, match=f"the primitive only_xla .*{__file__}:{refused.__code__.co_firstlineno}"
    ):
        compiled(refused, f32(4))(jnp.ones(4))
    with pytest.raises(js.UnsupportedError, match="float8_e8m0fnu"):
        compiled(double, jnp.ones(2, jnp.float8_e8m0fnu))(jnp.ones(2, jnp.float8_e8m0fnu))
    with pytest.raises(ValueError, match="has 2 entries, but the grid has 1"):
        compiled(double, f32(4), grid=(1,), compiler_params=js.pallas.CompilerParams(["parallel"] * 2))(jnp.ones(4))
    with pytest.raises(ValueError, match="must list"):
        js.pallas.CompilerParams(["fast"])


@pytest.mark.parametrize("steps", [6, 100])
def test_a_grid_that_is_too_long_for_an_overhanging_block(steps):
    spec = Spec((8, 10), lambda i: (i, 0))
    call = lambda steps: compiled(double, f32(37, 10), grid=(steps,), in_specs=[spec], out_specs=spec)(
        jnp.ones((37, 10))
    )
    for each in call, jax.jit(call):
        with fails("chose a block outside its shape"):
            each(steps).block_until_ready()


def test_captured_tracers_and_constants():
    @jax.jit
    def function(x, weights):
        def kernel(x_ref, o_ref):
            o_ref[...] = x_ref[...] * weights + np.arange(3, dtype="f4")

        spec = Spec((None, 3), lambda i: (i, 0))
        return compiled(kernel, x, grid=(2,), in_specs=[spec], out_specs=spec)(x)

    close(function(random(2, 3), random(3)), random(2, 3) * random(3) + np.arange(3))


def test_enable_and_interpret():
    def text(**options):
        return jax.jit(lambda x: pl.pallas_call(double, x, **options)(x)).lower(f32(4)).as_text()

    with js.pallas.enable():
        assert "jaxsplice.module" in text()
        assert "jaxsplice.module" not in text(interpret=True)
        close(pl.pallas_call(double, f32(5))(random(5)), 2 * random(5))
    with pytest.raises(ValueError, match="Only interpret mode"):
        text()
    on_tpu = jax.jit(compiled(double, f32(8, 128))).trace(f32(8, 128)).lower(lowering_platforms=("tpu",))
    assert "tpu_custom_call" in on_tpu.as_text()


def test_inside_shard_map():
    body = lambda x: compiled(double, f32(2))(x)
    function = jax.shard_map(body, mesh=mesh(4), in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False)
    close(jax.jit(function)(random(8)), 2 * random(8))


def test_debug_print(capsys):
    def kernel(x_ref, o_ref):
        pl.debug_print("step {}: {} {}", pl.program_id(0), x_ref[...], x_ref[0] > 0)
        double(x_ref, o_ref)

    spec = Spec((2,), lambda i: (i,))
    compiled(kernel, f32(4), grid=(2,), in_specs=[spec], out_specs=spec)(np.float32([-1.5, 2, 3, 4]))
    jax.effects_barrier()
    assert capsys.readouterr().out == "step 0: [-1.5  2. ] False\nstep 1: [3. 4.] True\n"


@pytest.mark.parametrize(
    ("program", "tasks"), [(ragged, 12), (halo, 3), (revisited, 3), (carried_scratch, 1), (aliased, 3), (masked, 3)]
)
def test_only_independent_axes_become_tasks(program, tasks):
    assert independent_steps(functools.partial(program, compiled), random(12, 12)) == tasks


def test_accumulator_that_one_axis_resets(capsys):
    def kernel(a_ref, b_ref, o_ref, total_ref):
        pl.when(pl.program_id(2) == 0)(lambda: total_ref.__setitem__(..., jnp.zeros((64, 64))))
        total_ref[...] += a_ref[...] @ b_ref[...]
        pl.when(pl.program_id(2) == pl.num_programs(2) - 1)(lambda: o_ref.__setitem__(..., total_ref[...]))

    def program(call, a):
        spec = lambda index: Spec((64, 64), index)
        specs = {"in_specs": [spec(lambda i, j, k: (i, k)), spec(lambda i, j, k: (k, j))]}
        scratch = [pltpu.VMEM((64, 64), jnp.float32)]
        return call(kernel, a, grid=(4, 4, 4), **specs, out_specs=spec(lambda i, j, k: (i, j)), scratch_shapes=scratch)(
            a, a
        )

    a = random(256, 256)
    text = source_of(capsys, program, a)
    assert independent_steps(functools.partial(program, compiled), a) == 16
    for heading in ("The kernel kernel", "grid mapping", "After lowering", "The schedule", "matmul", "The C++"):
        assert heading in text
    close(program(compiled, a), a @ a, 1e-3)


def test_code_does_not_grow_and_large_blocks_work(capsys):
    def lines(rows, columns):
        text = source_of(capsys, workloads.rowwise("", jax.nn.softmax, (rows, columns)).tiled, f32(rows, columns))
        return text.partition("The C++")[2].count("\n")

    # One more line asks whether to stop.
    assert lines(80_000, 1 << 20) - 1 <= lines(16, 1 << 20) <= 2 * lines(16, 256)
    x = random(8, 1 << 20)
    close(workloads.rowwise("", jax.nn.softmax, x.shape).tiled(compiled, x), jax.nn.softmax(x), 1e-5)


def test_docs_list_every_supported_primitive():
    groups = {}
    for name, rule in RULES.items():
        if not name.startswith(("jaxsplice", "pallas_tangent")):  # our own
            groups.setdefault(rule.group, []).append(name)
    table = "".join(f"| {group} | {', '.join(sorted(names))} |\n" for group, names in sorted(groups.items()))
    assert table in (ROOT / "docs/operations.md").read_text(), f"put this table in docs/operations.md:\n{table}"


def test_padding_on_both_axes_reads_as_nan():
    window = Spec((pl.Element(2, (2, 2)),) * 2, lambda i, j: (2 * i, 2 * j))
    specs = {"in_specs": [window], "out_specs": Spec((2, 2), lambda i, j: (i, j))}
    x = random(4, 4)
    np.testing.assert_array_equal(
        compiled(double, f32(8, 8), grid=(4, 4), **specs)(x), np.pad(2 * x, 2, constant_values=np.nan)
    )


@pytest.mark.parametrize("ordered", [False, True])
def test_our_debug_callbacks_in_a_kernel(capsys, ordered):
    def kernel(x_ref, o_ref):
        js.debug_print("step {}: {x}", pl.program_id(0), x=x_ref[...], ordered=ordered)
        js.debug_callback(lambda label, tree: print(label, tree["x"]), "first", {"x": x_ref[0]}, ordered=ordered)
        double(x_ref, o_ref)

    spec = Spec((2,), lambda i: (i,))
    jax.jit(compiled(kernel, f32(4), grid=(2,), in_specs=[spec], out_specs=spec))(np.float32([1, 2, 3, 4]))
    jax.effects_barrier()
    assert capsys.readouterr().out == "step 0: [1. 2.]\nfirst 1.0\nstep 1: [3. 4.]\nfirst 3.0\n"
    with pytest.raises(js.UnsupportedError, match="cannot compile the call of sin"):
        compiled(lambda x, o: o.set(js.pure_callback(np.sin, f32(4), x[...])), f32(4))(jnp.ones(4))


@pytest.mark.parametrize("around", [lambda f: f, jax.jit, jax.checkpoint, lambda f: lambda x: lax.map(f, x[None])])
def test_reverse_mode_names_its_remedy(around):
    x, ours = jnp.ones(4), compiled(double, f32(4))
    with js.pallas.enable():
        for call in (ours, pl.pallas_call(double, f32(4))):
            with pytest.raises(js.DerivativeError, match="(?s)kernel double.* has no VJP rule.*with_derivatives"):
                jax.grad(lambda x: around(call)(x).sum())(x)  # noqa: B023
    mended = js.with_derivatives(ours, vjp=lambda _, cotangent: (ours(cotangent),))
    close(jax.grad(lambda x: around(mended)(x).sum())(x), 2 * x)
