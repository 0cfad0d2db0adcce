"""Making jaxprs, and reading them."""

import functools
import inspect
import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import callback, core, debugging, effects, ffi, source_info_util, state
from jax._src.lax import special
from jax.extend.core import ClosedJaxpr, Effect, Jaxpr, Literal, Var, jaxprs_in_params, new_jaxpr_eqn
from jax.interpreters import partial_eval

from .avals import Aval
from .names import name_of
from .refs import evaluate, is_ref_aval, trace_open


def trace_closure(function: Callable[..., Any], avals: Sequence[Aval]) -> tuple[Any, list[Any], set[Effect]]:
    """Returns `evaluate(captured, arguments)`, what the function captured, and its effects on the world."""
    jaxpr, values = trace_open(function, [list(avals)])
    internal = effects.JaxprInputEffect | core.InternalMutableArrayEffect
    outward = {effect for effect in jaxpr.effects if not isinstance(effect, internal)}
    return lambda captured, arguments: jax.core.eval_jaxpr(jaxpr, [], *captured, *arguments), values, outward


def open_jaxpr(closed: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. From JAX 0.11 they are one object."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


CALLS = "jit closed_call core_call eval_jaxpr remat2 custom_jvp_call custom_vjp_call custom_vmap_call jaxsplice_fuse"


def is_call(eqn: Any) -> bool:
    """Whether all that it does, once it has been transformed, is to run its jaxpr."""
    return name_of(eqn) in CALLS.split()


def called_jaxpr(eqn: Any) -> Any:
    """Return the jaxpr that a call runs, with its constants."""
    return next(eqn.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in eqn.params)


def inlined(jaxpr: Any, captured: list[Any]) -> tuple[Any, list[Any]]:
    """Return what `trace_open` gave for one call of a jitted function, with that call replaced by its equations.

    jit's own `inline=True` loses the equations' source lines in some versions of JAX, and inlines too late in others.
    """
    if [eqn.primitive.name for eqn in jaxpr.eqns] != ["jit"]:
        return jaxpr, captured
    (eqn,) = jaxpr.eqns
    values = dict(zip(jaxpr.invars, captured, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    def run() -> list[Any]:
        values.update(zip(eqn.outvars, evaluate(called_jaxpr(eqn), read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    flat, captured = trace_open(run, [])
    return flat.replace(debug_info=jaxpr.debug_info.with_unknown_names()), captured


def jaxprs_in(eqn: Any) -> list[Any]:
    return list(jaxprs_in_params(eqn.params))


def map_jaxprs(eqn: Any, change: Callable[[Any], Any]) -> Any:
    """Return the equation with each jaxpr among its parameters changed."""

    def changed(value: Any) -> Any:
        if isinstance(value, tuple) and value and all(isinstance(x, Jaxpr | ClosedJaxpr) for x in value):
            return tuple(map(change, value))
        return change(value) if isinstance(value, Jaxpr | ClosedJaxpr) else value

    return eqn.replace(params={key: changed(value) for key, value in eqn.params.items()})


def closed_like(jaxpr: Any, constants: Sequence[Any], inputs: Sequence[Any]) -> Any:
    """With its inputs in this order, of which the first are given the `constants`. It must have no effect on a ref."""
    fixed, free, info = inputs[: len(constants)], inputs[len(constants) :], jaxpr.debug_info.with_unknown_names()
    return ClosedJaxpr(Jaxpr(fixed, free, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info, jaxpr.is_high), constants)


def without_dead_code(closed: Any) -> Any:
    """It keeps all inputs, and is closed if `closed` is."""
    jaxpr = open_jaxpr(closed)[0]
    return closed_as(closed, partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0])


def fold_of_used(closed: Any, used: Sequence[bool]) -> tuple[list[int], Any]:
    """Return the places of the totals of a fold that the `used` ones depend on, and its function of just those."""
    (jaxpr, constants), count = open_jaxpr(closed), len(used)
    while True:
        live, inputs = partial_eval.dce_jaxpr(jaxpr, used, instantiate=[*used, *used])
        needed = [inputs[k] or inputs[count + k] for k in range(count)]
        if needed == list(used):
            return [k for k in range(count) if used[k]], ClosedJaxpr(live, constants)
        used = needed


def ffi_attributes(eqn: Any) -> dict[str, Any]:
    """Of an ffi_call."""
    return ffi._unwrap_kwargs_hashable(eqn.params["attributes"])


def callback_function(eqn: Any) -> Callable[..., Any]:
    """Return the function that XLA would call for one of JAX's callbacks. It pickles if the user's function does."""
    wrappers: dict[str, Callable[..., Any]] = {
        "pure_callback": callback.pure_callback_impl,
        "io_callback": callback.io_callback_impl,
        "debug_callback": debugging.debug_callback_impl,
        "debug_print": debugging.debug_print_impl,
    }
    # The wrappers ignore the results' types, which may hold a mesh of this process.
    params = {key: () if key == "result_avals" else value for key, value in eqn.params.items()}
    return functools.partial(wrappers[eqn.primitive.name], **params)


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def is_ours(file: str) -> bool:
    return file.startswith(os.path.dirname(os.path.dirname(__file__)) + os.sep)


def frames_of(eqn: Any) -> list[Frame]:
    """Return the user's frames that made an equation, innermost first, as far as the function that was traced."""
    frames = source_info_util.user_frames(eqn.source_info.traceback)
    return [Frame(x.file_name, x.start_line, x.function_name) for x in frames if not is_ours(x.file_name)]


def definition_of(jaxpr: Any) -> tuple[Frame, ...]:
    """Return the first line of the function that a jaxpr was traced from, if that is known and is the user's."""
    info = open_jaxpr(jaxpr)[0].debug_info
    file = info.func_filename
    is_known = file and source_info_util.is_user_filename(file) and not is_ours(file)
    return (Frame(file, info.func_lineno, info.func_name),) if is_known else ()


def defined_like(closed: Any, other: Any) -> Any:
    """Return a jaxpr that says that it was traced from the same function as another."""
    info = open_jaxpr(other)[0].debug_info.with_unknown_names()
    return closed_as(closed, open_jaxpr(closed)[0].replace(debug_info=info))


def kernel_name(params: dict[str, Any]) -> str:
    """Of a pallas_call."""
    return str(params["name"] or params["jaxpr"].debug_info.func_name)


def scan_counts(eqn: Any) -> tuple[int, int]:
    """How many of its operands are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carries, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return len(list(consts)), len(list(carries))


class RefUses(NamedTuple):
    """Positions of equations, in order."""

    uses: list[int]
    writes: list[int]  # those of them that may write it


def ref_uses(eqns: Sequence[Any]) -> defaultdict[Any, RefUses]:
    """By variable. One that is not a ref has none."""
    found = defaultdict[Any, RefUses](lambda: RefUses([], []))
    for i, eqn in enumerate(eqns):
        changing = (e for e in eqn.effects if isinstance(e, state.WriteEffect | state.AccumEffect))
        targets = [getattr(e, "input" if hasattr(e, "input") else "input_index") for e in changing]
        written = {eqn.invars[t] if isinstance(t, int) else t for t in targets}
        if eqn.primitive.name.startswith("atomic"):
            written.add(eqn.invars[0])
        for ref in {v for v in eqn.invars if is_ref_aval(v.aval)}:
            found[ref].uses.append(i)
            if ref in written:
                found[ref].writes.append(i)
    return found


def written_refs(eqns: Sequence[Any]) -> set[Any]:
    """The variables of the refs that the equations may write."""
    return {ref for ref, found in ref_uses(eqns).items() if found.writes}


def named_like(function: Any, original: Any) -> Callable[..., Any]:
    """JAX then reports the name and the source line of `original`, but keeps the signature."""
    function.__name__ = getattr(original, "__name__", type(original).__name__)
    function.__signature__ = inspect.signature(function)
    function.__wrapped__ = original
    return function  # type: ignore[no-any-return]


DECOMPOSED = "bessel_i0e igamma igammac igamma_grad_a regularized_incomplete_beta polynomial"


def decomposition(eqn: Any) -> Callable[..., Any]:
    """One of DECOMPOSED, in the operations that JAX itself lowers it to."""
    name = eqn.primitive.name
    if name == "polynomial":
        return lambda x, *coefficients: functools.reduce(lambda total, c: total * x + c, coefficients[::-1])
    function = getattr(special, f"{name}_impl")
    return function if name == "bessel_i0e" else special._up_and_broadcast(function)  # type: ignore[no-any-return]


def expansion(eqn: Any) -> Any:
    """A jaxpr, if JAX defines the primitive by simpler ones, as it does jnp.searchsorted from 0.12.2. Or else None."""
    avals = [v.aval for v in eqn.invars]
    if not eqn.primitive.is_high(*avals, **eqn.params):
        return None
    return jax.make_jaxpr(functools.partial(eqn.primitive.to_lojax, **eqn.params))(*avals)


def failed_debug_checks(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """The operands of a pl.debug_check that say whether it failed; none unless such checks are on."""
    if not jax.config.jax_pallas_enable_debug_checks:  # type: ignore[attr-defined]
        return []
    return list(eqn.params["err_tree"].unflatten(operands)._pred.values())


def all_equations(eqns: Iterable[Any], skipping: Container[str] = ()) -> Iterator[Any]:
    """Yield each equation and then those inside it, unless its primitive's name is among those to skip."""
    for eqn in eqns:
        yield eqn
        for jaxpr in [] if name_of(eqn) in skipping else jaxprs_in(eqn):
            yield from all_equations(jaxpr.eqns, skipping)


def constants_in(eqns: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each literal of the equations, and each constant of a jaxpr inside them at any depth, with its type."""
    seen = set()
    pending = list(eqns)
    for eqn in pending:
        yield from ((x.val, x.aval) for x in eqn.invars if isinstance(x, Literal))
        values = (x for value in eqn.params.values() for x in (value if isinstance(value, tuple) else [value]))
        for closed in (x for x in values if isinstance(x, Jaxpr | ClosedJaxpr) and id(x) not in seen):
            seen.add(id(closed))
            jaxpr, constants = open_jaxpr(closed)
            yield from zip(constants, (v.aval for v in jaxpr.constvars), strict=False)
            pending += jaxpr.eqns


def has_primitive(jaxpr: Any, *names: str) -> bool:
    return any(name_of(eqn) in names for eqn in all_equations(jaxpr.eqns))


def variables(atoms: Iterable[Any]) -> list[Any]:
    """Return the operands or results that are not literals."""
    return [v for v in atoms if not isinstance(v, Literal)]


def new_equation(primitive: Any, avals_in: Sequence[Any], avals_out: Sequence[Any], params: dict[str, Any]) -> Any:
    """Return an equation between new variables, with no effects and no source line."""
    return new_jaxpr_eqn(list(map(Var, avals_in)), list(map(Var, avals_out)), primitive, params, frozenset())


def stable_text(jaxpr: Any) -> str:
    """The same in each run of a program."""
    return re.sub(r"0x[0-9a-f]+", "", str(jaxpr))


def closed_as(like: Any, jaxpr: Any) -> Any:
    """Return a rewritten jaxpr with the constants of the one that it came from, if that was closed."""
    return jaxpr if open_jaxpr(like)[0] is like else ClosedJaxpr(jaxpr, like.consts)
