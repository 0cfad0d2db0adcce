"""At each limit of docs/limits.md things work, and past it they are refused within little time and memory."""

import textwrap

import pytest
from support import ROOT, run_python

KERNELS = ROOT / "tests/python/programs.cpp"
CAPPED = """
    import resource
    from jaxsplice import _module as m, thunks as t
    lib = js.cpp.load(sys.argv[1])
    def run(body, x=np.float32(0), flag=True):
        t.jit(body)(ref := jax.new_ref(x), jax.new_ref(flag))
        return ref[...]
    def nested(depth, flag, x):
        t.cond(flag, lambda: nested(depth - 1, flag, x), lambda: None) if depth else t.memset(x, np.float32(1))
    def overlapped(count, x):
        for token in [t.async_start(lambda: t.memset(x.at[i], np.float32(1))) for i in range(count)]:
            t.async_done(token)
    def deep(depth, f=lambda x: x + 1):
        return deep(depth - 1, lambda x: jax.lax.cond(x > -1, f, lambda x: lib.checked(x), x)) if depth else f
    def summed(count):
        return js.pallas.pallas_call(lambda *r: r[-1].set(sum(x[...] for x in r[:-1])), jnp.zeros(()))(*np.ones(count))
    def broadcast(axes):
        return lib.axpy(1.0, *(jnp.ones([1 + (k + side) % 2 for k in range(axes)]) for side in (0, 1))).mean()
    def module(thunk):
        return m.write(m.Module((), (), thunk))
    def tree(depth, width, thunk=m.Sequence(())):
        return tree(depth - 1, width, m.Sequence((thunk,) * width)) if depth else thunk
    def with_slices(count):
        return m.Call(m.Callback(m.CallbackKind.LIVE, ''), (m.Slice(m.constant(np.int8(0))),) * count)
    def with_constant(size):
        return module(m.Raise(m.Slice(m.Allocation(np.dtype("u1"), (size,), data=bytes(size))), False))

    run(lambda x, _: t.memzero(x))
    mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (3 << 30),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (150, 150))
"""
WITHIN = {
    "run(lambda x, flag: nested(24, flag, x))": 1,
    "run(lambda x, _: overlapped(32, x), np.zeros(32)).sum()": 32,
    "run(lambda x, _: t.call_jax(lambda x: x.set(deep(70)(x[...])), x))": 1,
    "lib.checked(jnp.ones((1,) * 32)).sum()": 1,
    "broadcast(16)": 2,
    "summed(8190)": 8190,
    "len(module(tree(63, 1))) > 0": 1,
}
PAST = {
    "run(lambda x, flag: nested(25, flag, x))": "nested over 24 deep",
    "run(lambda x, _: overlapped(33, x), np.zeros(33))": "over 32 async regions",
    "run(lambda x, _: [t.memzero(x) for _ in range(10**12)])": "over 1,000,000 steps",
    "lib.checked(jnp.ones((1,) * 33))": "at most 32 dimensions",
    "jax.jit(lambda x: js.pure_callback(np.sum, x.sum(), x))(jnp.ones((1,) * 33))": "limit of 32",
    "js.pallas.pallas_call(lambda x, o: None, jnp.zeros(()))(jnp.ones((1,) * 33))": "at most 32 dimensions",
    "broadcast(17)": "16",
    "summed(8191)": "over 8,191 arrays",
    "module(tree(64, 1))": "nested over 64 deep",
    "module(with_slices(2**22 + 1))": "over 4,194,304 slices",
    "with_constant(2**30 + 1)": "pass large constants as operands",
}


def test_at_the_limits():
    code = textwrap.dedent(CAPPED) + "".join(f"print(float({case}))\n" for case in WITHIN)
    assert list(map(float, run_python(code, KERNELS).split())) == list(WITHIN.values())


@pytest.mark.slow
def test_past_the_limits():
    attempt = "try: print('accepted', {})\nexcept Exception as error: print(repr(str(error)))\n"
    lines = run_python(textwrap.dedent(CAPPED) + "".join(map(attempt.format, PAST)), KERNELS).splitlines()
    for line, (case, message) in zip(lines, PAST.items(), strict=True):
        assert message in line, case


@pytest.mark.slow
def test_arrays_of_over_two_billion_elements():
    code = """
        import mmap
        from jax.experimental import pallas as pl
        from jaxsplice import thunks as t
        lib, size, block = js.cpp.load(sys.argv[1]), 2**31 + 4096, pl.BlockSpec((2**20,), lambda i: (i,))
        pallas = lambda x, **options: js.pallas.pallas_call(lambda x, o: o.set(x[...] + 1), x, **options)(x)
        def in_place(x):
            t.jit(lambda x: [t.kernel(lib.next_byte, x, x), t.copy(x.at[-1], x.at[-2])])(ref := jax.new_ref(x))
            return jax.freeze(ref)
        def lent(_, out, x):
            np.add(x, 1, out=out)
        pages = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), "i1")  # zeros that take no memory
        pages[[5, 2**31 + 5, -2, -1]] = 1, 2, 3, 3
        x = jax.device_put(pages, may_alias=True)
        for function in [
            lib.next_row,
            lambda x: lib.add_bytes(x.reshape(-1, 1024), jnp.ones(1024, "i1")).reshape(-1),
            pallas,
            lambda x: pallas(x, grid=(2049,), in_specs=[block], out_specs=block),
            js.buffer_callback(lent, x),
            lambda x: js.pure_callback(lambda x: x.__iadd__(1), x, x),
            in_place,
        ]:
            y = np.asarray(jax.jit(function)(x))
            print(*y[[5, 2**31 - 1, 2**31 + 5, -2, -1]], np.count_nonzero(y) == size)
            del y
    """
    assert run_python(code, KERNELS) == "2 1 3 4 4 True\n" * 7
