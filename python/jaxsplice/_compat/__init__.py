"""Everything that jaxsplice needs from inside JAX. Nothing outside this package imports `jax._src`."""

from jax.extend.core import Effect
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.extend.mlir.dialects import stablehlo as hlo

from .avals import (
    Aval,
    abstract_token,
    batched_aval,
    constant_data,
    is_dma_semaphore,
    is_key,
    is_static_shape,
    match_varying_axes,
    physical,
    place_like,
    result_aval,
    summed_aval,
    varying_aval,
)
from .calls import batch_jaxpr, define_call_rules
from .effects import (
    DEBUG_EFFECTS,
    FFI_EFFECT,
    IO_EFFECTS,
    ORDERED_EFFECTS,
    barrier_tokens,
    current_tokens,
    with_unordered_twins,
)
from .expanding import KEPT, Lowered, lower_alone, spell_out, untyped_tracing
from .exports import parsed_export, with_effects
from .intercepting import Interception, Request, as_one_call, has_users_code, is_defined_by_jax
from .jaxprs import (
    CALLS,
    DECOMPOSED,
    Frame,
    all_equations,
    callback_function,
    called_jaxpr,
    closed_as,
    closed_like,
    constants_in,
    decomposition,
    defined_like,
    definition_of,
    expansion,
    failed_debug_checks,
    ffi_attributes,
    fold_of_used,
    frames_of,
    has_primitive,
    inlined,
    is_call,
    jaxprs_in,
    kernel_name,
    map_jaxprs,
    named_like,
    new_equation,
    open_jaxpr,
    ref_uses,
    scan_counts,
    stable_text,
    trace_closure,
    variables,
    without_dead_code,
    written_refs,
)
from .lowering import (
    LoweringContext,
    automatic_devices,
    automatic_mesh,
    broadcast_in_dim,
    constrain_to_type,
    default_platform,
    device_index,
    ffi_call,
    in_shard_map,
    is_exporting,
    lower_untyped,
    notes,
    on_several_devices,
    platform_of,
    reshape,
    source_location,
)
from .names import name_of
from .options import (
    CHOLESKY_FAILS_ON_NAN,
    COMPLEX_EXP_HAS_LIMITS,
    DIGAMMA_OF_ZERO_IS_INFINITE,
    accept_cpu_ffi_types,
    callback_options,
    checks_floats,
    dtype_promotion,
    ffi_handler,
    has_mesh,
    in_eager_shard_map,
    make_private_devices,
    x64_enabled,
    x64_enabled_globally,
)
from .primitives import (
    cache_weakly,
    define_checks,
    register_lowering,
    require_devices,
    small_cache,
)
from .profiling import HloOperation, hlo_operations, start_xla_trace, stop_xla_trace, whole_tracebacks
from .refs import (
    MEMORY_SPACE_CASTS,
    Bitcast,
    Indexer,
    Reshape,
    Slice,
    Transpose,
    assign,
    buffer_aval,
    current_trace,
    discharged,
    evaluate,
    evaluate_with_refs,
    has_refs,
    is_ref,
    is_ref_aval,
    is_staging,
    named_axes,
    outward_effects,
    split_ref,
    trace_open,
    trace_untyped,
)
