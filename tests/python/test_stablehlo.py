"""A primitive of another library is read from the StableHLO that it lowers to. XLA runs the same text."""

import itertools

import jax
import numpy as np
import pytest
from fuse_support import assert_computes
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

import jaxsplice as js
from jaxsplice._compiler.lowering import stablehlo

OPERANDS = {
    "f": np.float32([[0.5, -2.5, -0.0], [1.5, np.nan, 3]]),
    "g": np.float32([[2, -2.5, 0], [-np.inf, 1, 0.25]]),
    "i": np.int32([[0, 1, -7], [2, 64, -1]]),
    "j": np.int32([[1, 0, 2], [-1, 33, 64]]),
    "p": np.array([[True, False, True], [False, False, True]]),
    "z": np.complex64([[1j, -2, 0], [3 - 1j, -1j, 4]]),
    "n": np.int32(-1),
    "v": np.int32([[[0, 1], [2, 0]]]),
}
TYPES = {"F": "2x3xf32", "I": "2x3xi32", "P": "2x3xi1", "Z": "2x3xcomplex<f32>", "N": "i32", "S": "f32"}
TYPES |= {"V": "1x2x2xi32", "Q": "2x2xf32"}
PRELUDE = "".join(f"!{name} = tensor<{text}>\n" for name, text in TYPES.items())
SIGNATURE = "%f: !F, %g: !F, %i: !I, %j: !I, %p: !P, %z: !Z, %n: !N, %v: !V"
_names = itertools.count()


def primitive_of(result, body):
    """Return a function of OPERANDS, whose lowering is `body`. That defines %y, of the type `result`."""
    text = f"{PRELUDE} func.func private @NAME({SIGNATURE}) -> {result} {{ {body} return %y : {result} }}"

    def lower(ctx, *operands):
        name = f"case{next(_names)}"
        module = ir.Module.parse(text.replace("NAME", name))
        types = list(module.body.operations[0].type.results)
        ctx.module_context.module.body.append(module.body.operations[0])
        return func.CallOp(types, name, list(operands)).results

    *sizes, element = TYPES.get(result[1:], result[7:-1]).replace("complex<f32>", "c8").split("x")
    dtype = {"f32": "f4", "i32": "i4", "i1": "?", "c8": "c8"}[element]
    primitive = jax.extend.core.Primitive("theirs")
    primitive.def_abstract_eval(lambda *_: jax.core.ShapedArray(tuple(map(int, sizes)), np.dtype(dtype)))
    mlir.register_lowering(primitive, lower)
    return primitive.bind


def plain(names, operands, kind, dialect="stablehlo"):
    """Return a case for each operation, from operands of the type `kind` to another."""
    types = ", ".join([kind] * len(operands.split(",")))
    return {
        f"{name} {kind}": (kind, f'%y = "{dialect}.{name}"({operands}) : ({types}) -> {kind}') for name in names.split()
    }


def scatter(body, element="!S"):
    numbers = """inserted_window_dims = [1], input_batching_dims = [0], scatter_indices_batching_dims = [1],
        scatter_dims_to_operand_dims = [1], index_vector_dim = 0"""
    return f"""%u = stablehlo.slice %f [0:2, 0:2] : (!F) -> !Q
        %y = "stablehlo.scatter"(%g, %v, %u) ({{ ^bb0(%a: {element}, %b: {element}): {body} }})
        {{scatter_dimension_numbers = #stablehlo.scatter<{numbers}>}} : (!F, !V, !Q) -> !F"""


def constant(text, element):
    return "!F", f"%c = stablehlo.constant dense<{text}> : tensor<2x3x{element}>\n" + (
        f"%y = stablehlo.convert %c : (tensor<2x3x{element}>) -> !F"
    )


_UNARY = """abs cbrt ceil cosine exponential exponential_minus_one floor imag log log_plus_one logistic negate real
    round_nearest_afz round_nearest_even rsqrt sign sine sqrt tan tanh optimization_barrier"""
_SPECIAL = "acos acosh asin asinh atan atanh bessel_i1e cosh digamma erf erf_inv erfc lgamma sinh square"
_RETURN = "stablehlo.return"
READ = {
    **plain(_UNARY, "%f", "!F"),
    **plain("add atan2 divide maximum minimum multiply power remainder subtract", "%f, %g", "!F"),
    **plain(_SPECIAL, "%f", "!F", "chlo"),
    **plain("next_after polygamma zeta", "%g, %f", "!F", "chlo"),
    **plain("abs count_leading_zeros negate not popcnt sign", "%i", "!I"),
    **plain("and or xor divide remainder shift_left shift_right_arithmetic shift_right_logical", "%i, %j", "!I"),
    **plain("add multiply maximum minimum xor", "%p, %p", "!P"),
    **plain("sqrt sign log", "%z", "!Z"),
    **plain("clamp", "%g, %f, %g", "!F"),
    "complex": ("!Z", "%y = stablehlo.complex %f, %g : !Z"),
    "is_finite": ("!P", "%y = stablehlo.is_finite %g : (!F) -> !P"),
    "select": ("!F", "%y = stablehlo.select %p, %f, %g : !P, !F"),
    "total order": ("!P", "%y = stablehlo.compare LT, %f, %g, TOTALORDER : (!F, !F) -> !P"),
    "compare": ("!P", "%y = stablehlo.compare GE, %f, %g : (!F, !F) -> !P"),
    "complex to float": ("!F", "%y = stablehlo.convert %z : (!Z) -> !F"),
    "float to int": ("!I", "%y = stablehlo.convert %f : (!F) -> !I"),
    "bitcast": ("!I", "%y = stablehlo.bitcast_convert %g : (!F) -> !I"),
    "reduce_precision": ("!F", "%y = stablehlo.reduce_precision %f, format = e3m1 : !F"),
    "bfloat16 constants": constant("[[1.5, 0xFF80, -0.0], [0x7FC0, 3.0, 1.0e30]]", "bf16"),
    "float8 constants": constant("[[1.5, 448.0, -0.0], [0x7F, 3.0, 0.25]]", "f8E4M3FN"),
    "int4 constants": constant("[[1, -8, 0], [7, 3, -2]]", "i4"),
    "bool constants": constant("[[true, false, true], [true, true, false]]", "i1"),
    "true": constant("true", "i1"),
    "large unsigned": constant("4294967295", "ui32"),
    "complex constant": (
        "!Z",
        "%c = stablehlo.constant dense<(0x7F800000, -2.5)> : !Z\n%y = stablehlo.add %c, %z : !Z",
    ),
    "iota": ("!F", "%y = stablehlo.iota dim = 1 : !F"),
    "broadcast": ("tensor<3x4x2xf32>", "%y = stablehlo.broadcast_in_dim %f, dims = [2, 0] : (!F) -> tensor<3x4x2xf32>"),
    "transpose": ("tensor<2x1x2xi32>", "%y = stablehlo.transpose %v, dims = [2, 0, 1] : (!V) -> tensor<2x1x2xi32>"),
    "reshape": ("tensor<6xf32>", "%y = stablehlo.reshape %f : (!F) -> tensor<6xf32>"),
    "reverse": ("!F", "%y = stablehlo.reverse %f, dims = [1] : !F"),
    "slice": ("!Q", "%y = stablehlo.slice %f [0:2, 0:3:2] : (!F) -> !Q"),
    "concatenate": ("tensor<2x6xf32>", "%y = stablehlo.concatenate %f, %g, dim = 1 : (!F, !F) -> tensor<2x6xf32>"),
    "pad": (
        "!F",
        """%c = stablehlo.constant dense<9.0> : !S
        %y = stablehlo.pad %f, %c, low = [-1, 1], high = [1, -3], interior = [0, 1] : (!F, !S) -> !F""",
    ),
    "negative starts": (
        "!F",
        """%s = stablehlo.dynamic_slice %f, %n, %n, sizes = [2, 2] : (!F, !N, !N) -> !Q
        %y = stablehlo.dynamic_update_slice %g, %s, %n, %n : (!F, !Q, !N, !N) -> !F""",
    ),
    "dot": (
        "tensor<2xi32>",
        """%y = stablehlo.dot_general %i, %j, batching_dims = [0] x [0], contracting_dims = [1] x [1]
        : (!I, !I) -> tensor<2xi32>""",
    ),
    "gather with its vectors first": (
        "!Q",
        """%y = "stablehlo.gather"(%g, %v) {slice_sizes = array<i64: 1, 1>, dimension_numbers = #stablehlo.gather<
        collapsed_slice_dims = [1], operand_batching_dims = [0], start_indices_batching_dims = [1],
        start_index_map = [1], index_vector_dim = 0>} : (!F, !V) -> !Q""",
    ),
    "scatter that stores": ("!F", scatter(f"{_RETURN} %b : !S")),
    "scatter that adds": ("!F", scatter(f"%c = stablehlo.add %b, %a : !S\n{_RETURN} %c : !S")),
    "reduce": (
        "tensor<2xi32>",
        "%y = stablehlo.reduce(%i init: %n) applies stablehlo.add across dimensions = [1] : (!I, !N) -> tensor<2xi32>",
    ),
    "case out of range": (
        "!F",
        f'%y = "stablehlo.case"(%n) ({{ {_RETURN} %f : !F }}, {{ {_RETURN} %g : !F }}) : (!N) -> !F',
    ),
    "if": (
        "!F",
        f"""%c = stablehlo.convert %n : (!N) -> tensor<i1>
        %y = "stablehlo.if"(%c) ({{ {_RETURN} %f : !F }}, {{ {_RETURN} %g : !F }}) : (tensor<i1>) -> !F""",
    ),
    "while": (
        "!N",
        f"""%limit = stablehlo.constant dense<-20> : !N
        %y = stablehlo.while(%k = %n) : !N cond {{
            %c = stablehlo.compare GT, %k, %limit : (!N, !N) -> tensor<i1>
            {_RETURN} %c : tensor<i1>
        }} do {{ %next = stablehlo.add %k, %k : !N\n{_RETURN} %next : !N }}""",
    ),
}
LEFT = {
    **plain("power", "%i, %j", "!I"),
    "scatter that keeps": ("!F", scatter(f"{_RETURN} %a : !S")),
    "scatter that ignores its sum": ("!F", scatter(f"%c = stablehlo.add %a, %b : !S\n{_RETURN} %a : !S")),
    "scatter that doubles": ("!F", scatter(f"%c = stablehlo.add %b, %b : !S\n{_RETURN} %c : !S")),
    "tuple": ("!F", "%t = stablehlo.tuple %f : tuple<!F>\n%y = stablehlo.get_tuple_element %t[0] : (tuple<!F>) -> !F"),
}


def test_operations_are_read_as_xla_runs_them():
    functions = {name: primitive_of(*case) for name, case in READ.items()}
    run = lambda *operands: {name: function(*operands) for name, function in functions.items()}
    actual, expected = js.fuse(run, strict=True)(*OPERANDS.values()), jax.jit(run)(*OPERANDS.values())
    for name in functions:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-5, atol=1e-6, strict=True, err_msg=name)


def test_every_row_of_the_table_has_a_case():
    text = "".join(body for _, body in READ.values())
    untested = {name for name in stablehlo._PLAIN if f"hlo.{name}" not in text}
    assert untested == {"exp2", "log2", "sharding_constraint"}  # which only some versions of JAX, or of its modes, emit


@pytest.mark.parametrize("name", LEFT)
def test_what_cannot_be_read_is_left_to_xla(name):
    function = primitive_of(*LEFT[name])
    with pytest.warns(js.FallbackWarning, match="the primitive theirs"):
        assert_computes(js.fuse(function)(*OPERANDS.values()), function, *OPERANDS.values())


def test_a_primitive_may_have_the_name_of_one_of_jaxs():
    def theirs(name):
        primitive = jax.extend.core.Primitive(name)
        primitive.def_abstract_eval(lambda x: x)
        mlir.register_lowering(primitive, mlir.lower_fun(lambda x: 4 * x * (1 - x), multiple_results=False))
        return primitive.bind

    functions = list(map(theirs, ["logistic", "fft", "roll", "scan", "cond", "jit", "shard_map", "dot_general"]))
    outer = jax.extend.core.Primitive("outer")
    outer.def_abstract_eval(lambda x: x)
    mlir.register_lowering(outer, mlir.lower_fun(functions[0], multiple_results=False))
    for strict in True, False:
        results = js.fuse(lambda x: [f(x) for f in (*functions, outer.bind)], strict=strict)(np.float32([0.25, 2]))
        assert np.array(results).tolist() == [[0.75, -8]] * 9
