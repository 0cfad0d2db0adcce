"""Turns a StableHLO module back into a jaxpr, so that a primitive without a rule can still be compiled.

The module is interpreted while JAX traces, and each operation becomes a call of jax.lax. An operation without
attributes is a row of _PLAIN, such as "negate": lax.neg. Any other operation is a `read_<name>` method of _Reader.

A translation is right if JAX lowers it to just that operation again. If JAX rejects the call, or gives a type other
than the one that the module declares, then the module is unreadable and the primitive is left to XLA.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _compat
from ..._compat import hlo, ir
from .attributes import UnreadableError, constant_of, spec_of, to_keyword
from .definitions.ordering import total_order

_DIALECTS = ("stablehlo", "func", "sdy")
_PYTHON_CALLBACK = "xla_ffi_python_cpu_callback"
_TYPED_FFI = 4  # a custom call's api_version
_SAME_NAME = """abs atan2 cbrt ceil complex floor is_finite log logistic rsqrt shift_left shift_right_arithmetic
    shift_right_logical sign sqrt tan tanh"""
_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in _SAME_NAME.split()},
    "add": jnp.add,  # Unlike lax.add, it takes bools.
    "and": lax.bitwise_and,
    "clamp": lax.clamp,
    "cosine": lax.cos,
    "count_leading_zeros": lax.clz,
    "divide": lax.div,
    "dynamic_update_slice": lambda x, update, *starts: lax.dynamic_update_slice_p.bind(x, update, *starts),
    "exp2": lax.exp2,
    "exponential": lax.exp,
    "exponential_minus_one": lax.expm1,
    "imag": jnp.imag,  # Unlike lax.imag, it takes floats.
    "log2": jnp.log2,
    "log_plus_one": lax.log1p,
    "maximum": lax.max,
    "minimum": lax.min,
    "multiply": jnp.multiply,
    "negate": lax.neg,
    "not": lax.bitwise_not,
    "optimization_barrier": lambda *xs: xs,
    "or": lax.bitwise_or,
    "popcnt": lax.population_count,
    "power": lax.pow,  # It rejects integers, on which versions of XLA differ.
    "real": jnp.real,
    "remainder": lax.rem,
    "round_nearest_afz": lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    "round_nearest_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "select": lax.select,
    "sharding_constraint": lambda x: x,
    "sine": lax.sin,
    "subtract": lax.sub,
    "xor": lax.bitwise_xor,
}
_COMPARISONS = {"EQ": lax.eq, "NE": lax.ne, "LT": lax.lt, "LE": lax.le, "GT": lax.gt, "GE": lax.ge}
_SCATTERS = {
    "add": lax.scatter_add,
    "multiply": lax.scatter_mul,
    "maximum": lax.scatter_max,
    "minimum": lax.scatter_min,
}


def _name(op: Any) -> str:
    """Return the name of an operation, without its dialect if that is one of _DIALECTS."""
    dialect, _, name = str(op.operation.name).partition(".")
    return name if dialect in _DIALECTS else str(op.operation.name)


def _check_types(declared: Sequence[Any], values: Sequence[Any], what: str) -> None:
    specs = map(spec_of, declared)
    if [(x.shape, x.dtype) for x in values] != [(spec.shape, spec.dtype) for spec in specs]:
        raise UnreadableError(f"{what} with these types")


class _Reader:
    """Interprets a module. Calling a reader with JAX values runs the module's main function on them."""

    def __init__(self, lowered: _compat.Lowered) -> None:
        self._functions = {op.name.value: op for op in lowered.module.body.operations if _name(op) == "func"}
        self._lowered = lowered
        self._values: dict[Any, Any] = {}  # the JAX value of each MLIR value

    def __call__(self, *operands: Any) -> list[Any]:
        return self._region(self._functions["main"].body, *operands)

    def _region(self, region: Any, *operands: Any) -> list[Any]:
        (block,) = region.blocks
        _check_types(block.arguments, operands, "a region")
        self._values.update(zip(block.arguments, operands, strict=True))
        *ops, last = block.operations
        for op in ops:
            results = self._results(op, [self._values[x] for x in op.operands])
            _check_types(op.results, results, op.operation.name)
            self._values.update(zip(op.results, results, strict=True))
        return [self._values[x] for x in last.operands]

    def _results(self, op: Any, operands: Sequence[Any]) -> Sequence[Any]:
        name = _name(op)
        if name not in _PLAIN and not hasattr(self, f"read_{name}"):
            raise UnreadableError(f"the operation {op.operation.name}")
        try:
            results = _PLAIN[name](*operands) if name in _PLAIN else getattr(self, f"read_{name}")(op, *operands)
        except (TypeError, ValueError) as error:
            raise UnreadableError(f"{op.operation.name} with these operands") from error
        return results if isinstance(results, list | tuple) else [results]

    def read_constant(self, op: Any) -> Any:
        value = constant_of(op)
        if value.size and not any(value.strides):  # All the elements are equal.
            return lax.broadcast(value[(0,) * value.ndim], value.shape)
        return jnp.asarray(value)

    def read_iota(self, op: Any) -> Any:
        return lax.broadcasted_iota(spec_of(op.result).dtype, spec_of(op.result).shape, op.iota_dimension.value)

    def read_convert(self, op: Any, x: Any) -> Any:
        dtype = spec_of(op.result).dtype
        return lax.convert_element_type(x if dtype.kind == "c" else jnp.real(x), dtype)

    def read_reduce_precision(self, op: Any, x: Any) -> Any:
        return lax.reduce_precision(x, op.exponent_bits.value, op.mantissa_bits.value)

    def read_bitcast_convert(self, op: Any, x: Any) -> Any:
        return lax.bitcast_convert_type(x, spec_of(op.result).dtype)

    def read_compare(self, op: Any, x: Any, y: Any) -> Any:
        direction = hlo.ComparisonDirectionAttr(op.comparison_direction).value
        if op.compare_type is not None and hlo.ComparisonTypeAttr(op.compare_type).value == "TOTALORDER":
            if x.dtype.itemsize == 1:  # Some 8-bit floats have their NaN in the place of -0.
                raise UnreadableError(f"the total order of {x.dtype}")
            x, y = total_order(x), total_order(y)
        return _COMPARISONS[direction](x, y)

    def read_broadcast_in_dim(self, op: Any, x: Any) -> Any:
        # StableHLO allows the axes in any order, and JAX needs them ascending.
        axes = list(op.broadcast_dimensions)
        return lax.broadcast_in_dim(lax.transpose(x, np.argsort(axes).tolist()), spec_of(op.result).shape, sorted(axes))

    def read_broadcast(self, op: Any, x: Any) -> Any:
        return lax.broadcast(x, list(op.broadcast_sizes))

    def read_reshape(self, op: Any, x: Any) -> Any:
        return lax.reshape(x, spec_of(op.result).shape)

    def read_transpose(self, op: Any, x: Any) -> Any:
        return lax.transpose(x, list(op.permutation))

    def read_reverse(self, op: Any, x: Any) -> Any:
        return lax.rev(x, list(op.dimensions))

    def read_slice(self, op: Any, x: Any) -> Any:
        return lax.slice(x, list(op.start_indices), list(op.limit_indices), list(op.strides))

    def read_dynamic_slice(self, op: Any, x: Any, *starts: Any) -> Any:
        return lax.dynamic_slice(x, starts, list(op.slice_sizes), allow_negative_indices=False)

    def read_concatenate(self, op: Any, *parts: Any) -> Any:
        return lax.concatenate(parts, op.dimension.value)

    def read_pad(self, op: Any, x: Any, value: Any) -> Any:
        return lax.pad(x, value, list(zip(op.edge_padding_low, op.edge_padding_high, op.interior_padding, strict=True)))

    def read_dot_general(self, op: Any, x: Any, y: Any) -> Any:
        if op.algorithm is not None:
            raise UnreadableError("a product that names its algorithm")
        numbers = hlo.DotDimensionNumbers(op.dot_dimension_numbers)
        summed = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
        batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
        return lax.dot_general(x, y, (summed, batch), preferred_element_type=spec_of(op.result).dtype)

    def read_gather(self, op: Any, x: Any, indices: Any) -> Any:
        n = hlo.GatherDimensionNumbers(op.dimension_numbers)
        indices, batch_axes = _vectors_last(indices, n.index_vector_dim, n.start_indices_batching_dims)
        axes = n.offset_dims, n.collapsed_slice_dims, n.start_index_map, n.operand_batching_dims, batch_axes
        return lax.gather(x, indices, lax.GatherDimensionNumbers(*map(tuple, axes)), list(op.slice_sizes), mode="clip")

    def read_scatter(self, op: Any, *operands: Any) -> Any:
        if len(op.results) != 1:
            raise UnreadableError("a scatter of several arrays")
        x, indices, updates = operands
        n = hlo.ScatterDimensionNumbers(op.scatter_dimension_numbers)
        indices, batch_axes = _vectors_last(indices, n.index_vector_dim, n.scatter_indices_batching_dims)
        axes = n.update_window_dims, n.inserted_window_dims, n.scattered_dims_to_operand_dims, n.input_batching_dims
        numbers = lax.ScatterDimensionNumbers(*map(tuple, (*axes, batch_axes)))
        return _scatter_for(op.update_computation)(x, indices, updates, numbers, mode="drop")

    def read_reduce(self, op: Any, *operands: Any) -> Any:
        arrays, initial = operands[: len(op.results)], operands[len(op.results) :]
        axes = list(op.dimensions)
        return lax.reduce(list(arrays), list(initial), lambda xs, ys: self._region(op.body, *xs, *ys), axes)

    def read_while(self, op: Any, *initial: Any) -> Any:
        return lax.while_loop(
            lambda xs: self._region(op.cond, *xs)[0], lambda xs: self._region(op.body, *xs), list(initial)
        )

    def read_case(self, op: Any, index: Any) -> Any:
        branches = [functools.partial(self._region, region) for region in op.branches]
        # For a negative index StableHLO takes the last branch, and JAX would take the first.
        return lax.switch(jnp.where(index < 0, len(branches), index), branches)

    def read_if(self, op: Any, condition: Any) -> Any:
        return lax.cond(condition, *(functools.partial(self._region, region) for region in op.regions))

    def read_call(self, op: Any, *operands: Any) -> Any:
        return self._region(self._functions[op.callee.value].body, *operands)

    def read_composite(self, op: Any, *operands: Any) -> Any:
        return self._region(self._functions[op.decomposition.value].body, *operands)

    def read_custom_call(self, op: Any, *operands: Any) -> Any:
        target = op.call_target_name.value
        specs = list(map(spec_of, op.results))
        if target == _compat.KEPT:  # The call stands for a primitive that has a rule, and so was not lowered.
            return self._lowered.kept[int(op.backend_config.value)](*operands)
        keywords = _keywords_of(op)
        if len(op.called_computations):
            raise UnreadableError(f"the custom call {target}, which calls a function")
        if target == _PYTHON_CALLBACK and not op.has_side_effect.value:
            callback = self._lowered.callbacks[int(keywords["index"])]
            return jax.pure_callback(functools.partial(_on_numpy_arrays, callback), specs, *operands)
        # An alias has one index into the results, or none if there is only one result. Hence the sum below.
        aliases = map(hlo.OutputOperandAlias, op.output_operand_aliases or ())
        return jax.ffi.ffi_call(
            target,
            specs,
            has_side_effect=op.has_side_effect.value,
            input_layouts=_layouts_of(op, "operand_layouts"),
            output_layouts=_layouts_of(op, "result_layouts"),
            input_output_aliases={alias.operand_index: sum(alias.output_tuple_indices) for alias in aliases},
        )(*operands, **keywords)


def _keywords_of(call: Any) -> Any:
    """Return the attributes that a custom call passes to its FFI handler."""
    if "mhlo.backend_config" in call.attributes:
        return to_keyword(call.attributes["mhlo.backend_config"])
    if call.api_version.value == _TYPED_FFI:
        return to_keyword(call.backend_config) if isinstance(call.backend_config, ir.DictAttr) else {}
    raise UnreadableError(f"the custom call {call.call_target_name.value}, which is of XLA's older kind")


def _layouts_of(call: Any, name: str) -> Any:
    """Return the layouts in a custom call's attribute, or None. XLA lists the minor axis first, and jax.ffi last."""
    if name not in call.attributes:
        return None
    return [[*map(int, layout)][::-1] for layout in call.attributes[name]]


def _on_numpy_arrays(callback: Callable[..., Any], *arrays: Any) -> list[Any]:
    return list(callback(*map(np.asarray, arrays)))


def _vectors_last(indices: Any, axis: int, batch_axes: Sequence[int]) -> tuple[Any, list[int]]:
    """Move the axis of the index vectors to the end, as JAX has it. Also return where the batch axes are then."""
    moved = indices[..., None] if axis == indices.ndim else jnp.moveaxis(indices, axis, -1)
    return moved, [k - 1 if k > axis else k for k in batch_axes]


def _scatter_for(region: Any) -> Any:
    """Return the scatter function of jax.lax that combines an element with its update as the region does."""
    (block,) = region.blocks
    *ops, last = block.operations
    if not ops and list(last.operands) == [block.arguments[1]]:
        return lax.scatter
    is_plain = len(ops) == 1 and set(ops[0].operands) == set(block.arguments)
    if is_plain and list(last.operands) == list(ops[0].results) and _name(ops[0]) in _SCATTERS:
        return _SCATTERS[_name(ops[0])]
    raise UnreadableError("a scatter that applies a function")


def to_jaxpr(lowered: _compat.Lowered, avals: Sequence[Any]) -> Any:
    """Return a jaxpr of the module's main function, for operands of these types, or raise UnreadableError."""
    if not _compat.spell_out(lowered.module):
        raise UnreadableError("a special function that StableHLO has no formula for")
    with lowered.module.context, ir.Location.unknown(), jax.enable_x64(True), _compat.untyped_tracing():
        return jax.make_jaxpr(_Reader(lowered))(*(_compat.Aval(aval.shape, aval.dtype) for aval in avals))
