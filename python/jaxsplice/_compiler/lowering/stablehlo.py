"""Reads StableHLO back, as calls of jax.lax. Each operation is one row of a table, or one short function."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _compat
from ..._compat import hlo, ir


class UnreadableError(Exception):
    """Its text names an operation that is not in the table."""


_SAME_NAME = """abs add atan2 cbrt ceil complex floor imag is_finite log logistic population_count real rsqrt
    shift_left shift_right_arithmetic shift_right_logical sign sqrt tan tanh acos acosh asin asinh atan atanh
    bessel_i1e cosh digamma erf erf_inv erfc lgamma polygamma sinh square zeta"""
_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in _SAME_NAME.split()},
    "add": jnp.add,  # of bools too
    "and": lax.bitwise_and,
    "clamp": lax.clamp,
    "cosine": lax.cos,
    "count_leading_zeros": lax.clz,
    "divide": lax.div,
    "dynamic_update_slice": lambda x, update, *starts: lax.dynamic_update_slice_p.bind(x, update, *starts),
    "exponential": lax.exp,
    "exponential_minus_one": lax.expm1,
    "log_plus_one": lax.log1p,
    "maximum": lax.max,
    "minimum": lax.min,
    "multiply": jnp.multiply,
    "negate": lax.neg,
    "next_after": lax.nextafter,
    "not": lax.bitwise_not,
    "optimization_barrier": lambda *xs: xs,
    "or": lax.bitwise_or,
    "power": lambda x, y: x**y,
    "remainder": lax.rem,
    "round_nearest_afz": lax.round,
    "round_nearest_even": jnp.round,
    "select": lax.select,
    "sharding_constraint": lambda x: x,
    "sine": lax.sin,
    "subtract": lax.sub,
    "xor": lax.bitwise_xor,
}
_COMPARISONS = {"EQ": lax.eq, "NE": lax.ne, "LT": lax.lt, "LE": lax.le, "GT": lax.gt, "GE": lax.ge}
_FOLDS = {"add": lax.add, "multiply": lax.mul, "maximum": lax.max, "minimum": lax.min}
_FOLDS |= {"and": lax.bitwise_and, "or": lax.bitwise_or, "xor": lax.bitwise_xor}
_DTYPES = {"i1": "bool", "bf16": "bfloat16", "complex<f32>": "complex64", "complex<f64>": "complex128"}
_DTYPES |= {f"{short}{n}": f"{name}{n}" for short, name in [("i", "int"), ("ui", "uint")] for n in (8, 16, 32, 64)}
_DTYPES |= {f"f{n}": f"float{n}" for n in (16, 32, 64)}


def _dtype(element_type: Any) -> Any:
    if str(element_type) not in _DTYPES:
        raise UnreadableError(f"a value of type {element_type}")
    return jnp.dtype(_DTYPES[str(element_type)])


def _spec(value: Any) -> jax.ShapeDtypeStruct:
    if not isinstance(value.type, ir.RankedTensorType):
        raise UnreadableError(f"a value of type {value.type}")
    return jax.ShapeDtypeStruct(value.type.shape, _dtype(value.type.element_type))


def _name(op: Any) -> str:
    return str(op.operation.name).partition(".")[2]


def _python(attribute: Any) -> Any:
    """An attribute of a custom call, as jax.ffi takes it."""
    if isinstance(attribute, ir.BoolAttr | ir.StringAttr):
        return attribute.value
    if isinstance(attribute, ir.IntegerAttr | ir.FloatAttr):
        return _dtype(attribute.type).type(attribute.value)
    if isinstance(attribute, ir.DictAttr):
        return {attribute[k].name: _python(attribute[k].attr) for k in range(len(attribute))}
    if isinstance(attribute, ir.DenseElementsAttr):
        return np.array(attribute)
    raise UnreadableError(f"the attribute {attribute}")


class Reader:
    """Calling it with JAX values runs the module's main function."""

    def __init__(self, lowered: _compat.Lowered) -> None:
        self._functions = {op.name.value: op for op in lowered.module.body.operations if _name(op) == "func"}
        self._kept = lowered.kept
        self._values: dict[Any, Any] = {}

    def __call__(self, *operands: Any) -> list[Any]:
        return self._region(self._functions["main"].body, *operands)

    def _region(self, region: Any, *operands: Any) -> list[Any]:
        (block,) = region.blocks
        self._values.update(zip(block.arguments, operands, strict=True))
        *ops, last = block.operations
        for op in ops:
            name, arguments = _name(op), [self._values[x] for x in op.operands]
            if name not in _PLAIN and not hasattr(self, f"read_{name}"):
                raise UnreadableError(f"the operation {op.operation.name}")
            results = _PLAIN[name](*arguments) if name in _PLAIN else getattr(self, f"read_{name}")(op, *arguments)
            self._values.update(
                zip(op.results, results if isinstance(results, list | tuple) else [results], strict=True)
            )
        return [self._values[x] for x in last.operands]

    def _fold(self, region: Any) -> Callable[..., Any] | None:
        """The function of a region that only combines its two arguments. JAX has quicker primitives for those."""
        (block,) = region.blocks
        first, *others = block.operations
        is_plain = len(others) == 1 and len(block.arguments) == 2 and set(first.operands) == set(block.arguments)
        return _FOLDS.get(_name(first)) if is_plain else None

    def read_constant(self, op: Any) -> Any:
        spec = _spec(op.result)
        if spec.dtype.kind == "c":  # which MLIR's bindings can only print
            pairs = re.findall("dense<[^>]*>", str(op))[0].replace("(", "[").replace(")", "]")
            shape = "".join(f"{size}x" for size in (() if pairs.count("[") == 1 else spec.shape))
            parts = np.array(ir.Attribute.parse(f"{pairs} : tensor<{shape}2xf{4 * spec.dtype.itemsize}>"))
            return jnp.broadcast_to(parts.view(spec.dtype)[..., 0], spec.shape)
        if op.value.is_splat:
            return jnp.full(spec.shape, np.array(op.value.get_splat_value().value).astype(spec.dtype))
        if spec.dtype == jnp.bfloat16:
            raise UnreadableError("an array of bfloat16 constants")
        return jnp.asarray(np.array(op.value).astype(spec.dtype).reshape(spec.shape))

    def read_iota(self, op: Any) -> Any:
        return lax.broadcasted_iota(_spec(op.result).dtype, _spec(op.result).shape, op.iota_dimension.value)

    def read_convert(self, op: Any, x: Any) -> Any:
        return lax.convert_element_type(x, _spec(op.result).dtype)

    def read_bitcast_convert(self, op: Any, x: Any) -> Any:
        return lax.bitcast_convert_type(x, _spec(op.result).dtype)

    def read_compare(self, op: Any, x: Any, y: Any) -> Any:
        direction = hlo.ComparisonDirectionAttr(op.comparison_direction).value
        if op.compare_type is not None and hlo.ComparisonTypeAttr(op.compare_type).value == "TOTALORDER":
            x, y = (lax.bitcast_convert_type(z, np.dtype(f"i{z.dtype.itemsize}")) for z in (x, y))
            x, y = (jnp.where(z < 0, z ^ jnp.iinfo(z.dtype).max, z) for z in (x, y))
        return _COMPARISONS[direction](x, y)

    def read_broadcast_in_dim(self, op: Any, x: Any) -> Any:
        axes = list(op.broadcast_dimensions)
        return lax.broadcast_in_dim(lax.transpose(x, np.argsort(axes).tolist()), _spec(op.result).shape, sorted(axes))

    def read_broadcast(self, op: Any, x: Any) -> Any:
        return lax.broadcast(x, list(op.broadcast_sizes))

    def read_reshape(self, op: Any, x: Any) -> Any:
        return lax.reshape(x, _spec(op.result).shape)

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
        numbers = hlo.DotDimensionNumbers(op.dot_dimension_numbers)
        summed = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
        batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
        return lax.dot_general(x, y, (summed, batch), preferred_element_type=_spec(op.result).dtype)

    def read_gather(self, op: Any, x: Any, indices: Any) -> Any:
        n = hlo.GatherDimensionNumbers(op.dimension_numbers)
        axes = n.offset_dims, n.collapsed_slice_dims, n.start_index_map
        numbers = lax.GatherDimensionNumbers(
            *map(tuple, (*axes, n.operand_batching_dims, n.start_indices_batching_dims))
        )
        return lax.gather(x, _vectors_last(indices, n.index_vector_dim), numbers, list(op.slice_sizes), mode="clip")

    def read_scatter(self, op: Any, *operands: Any) -> Any:
        n, (block,) = hlo.ScatterDimensionNumbers(op.scatter_dimension_numbers), op.update_computation.blocks
        functions = {
            lax.add: lax.scatter_add,
            lax.mul: lax.scatter_mul,
            lax.max: lax.scatter_max,
            lax.min: lax.scatter_min,
        }
        is_store = list(next(iter(block.operations)).operands) == [block.arguments[1]] and len(block.operations) == 1
        scatter: Any = lax.scatter if is_store else functions.get(self._fold(op.update_computation))  # type: ignore[arg-type]
        if scatter is None or len(operands) != 3:
            raise UnreadableError("a scatter that applies a function")
        axes = n.update_window_dims, n.inserted_window_dims, n.scattered_dims_to_operand_dims
        numbers = lax.ScatterDimensionNumbers(
            *map(tuple, (*axes, n.input_batching_dims, n.scatter_indices_batching_dims))
        )
        return scatter(operands[0], _vectors_last(operands[1], n.index_vector_dim), operands[2], numbers, mode="drop")

    def read_reduce(self, op: Any, *operands: Any) -> Any:
        arrays, initial, axes = operands[: len(op.results)], operands[len(op.results) :], list(op.dimensions)
        return lax.reduce(list(arrays), list(initial), lambda xs, ys: self._region(op.body, *xs, *ys), axes)

    def read_while(self, op: Any, *initial: Any) -> Any:
        return lax.while_loop(
            lambda xs: self._region(op.cond, *xs)[0], lambda xs: self._region(op.body, *xs), list(initial)
        )

    def read_case(self, op: Any, index: Any) -> Any:
        branches = [functools.partial(self._region, region) for region in op.branches]
        return lax.switch(jnp.where(index < 0, len(branches), index), branches)

    def read_if(self, op: Any, condition: Any) -> Any:
        return lax.cond(condition, *(functools.partial(self._region, region) for region in op.regions))

    def read_call(self, op: Any, *operands: Any) -> Any:
        return self._region(self._functions[op.callee.value].body, *operands)

    def read_composite(self, op: Any, *operands: Any) -> Any:
        return self._region(self._functions[op.decomposition.value].body, *operands)

    def read_custom_call(self, op: Any, *operands: Any) -> Any:
        target, attributes = op.call_target_name.value, op.attributes
        if target == _compat.KEPT:
            return self._kept[int(op.backend_config.value)](*operands)
        if "mhlo.backend_config" not in attributes:  # a handler of XLA's older kind
            raise UnreadableError(f"the custom call {target}")

        def layouts(name: str) -> Any:
            return [[*map(int, layout)][::-1] for layout in attributes[name]] if name in attributes else None

        aliases = map(hlo.OutputOperandAlias, op.output_operand_aliases or ())
        return jax.ffi.ffi_call(
            target,
            list(map(_spec, op.results)),
            input_layouts=layouts("operand_layouts"),
            output_layouts=layouts("result_layouts"),
            input_output_aliases={alias.operand_index: sum(alias.output_tuple_indices) for alias in aliases},
        )(*operands, **_python(attributes["mhlo.backend_config"]))


def _vectors_last(indices: Any, axis: int) -> Any:
    return indices[..., None] if axis == indices.ndim else jnp.moveaxis(indices, axis, -1)


def to_jaxpr(lowered: _compat.Lowered, avals: Sequence[Any]) -> Any:
    with lowered.module.context, jax.enable_x64(True), _compat.untyped_tracing():
        return jax.make_jaxpr(Reader(lowered))(*(_compat.Aval(aval.shape, aval.dtype) for aval in avals))
