// The C interface between the jaxsplice runtime and a library of kernels.
//
// kernel.h generates all of this from plain C++ functions, so few people need it directly.
//
// Compatibility: a library built against ABI version N loads in every later release. Structs that
// the runtime hands to a kernel only grow at the end; any other change raises the version.
#ifndef JAXSPLICE_ABI_H_
#define JAXSPLICE_ABI_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define JAXSPLICE_ABI_VERSION 1

// The most parameters that a kernel can have, attributes included.
#define JAXSPLICE_MAX_PARAMS 64

// Element types. The numbers are XLA's, and are stored in modules.
enum {
  JAXSPLICE_BOOL = 1,
  JAXSPLICE_INT8 = 2,
  JAXSPLICE_INT16 = 3,
  JAXSPLICE_INT32 = 4,
  JAXSPLICE_INT64 = 5,
  JAXSPLICE_UINT8 = 6,
  JAXSPLICE_UINT16 = 7,
  JAXSPLICE_UINT32 = 8,
  JAXSPLICE_UINT64 = 9,
  JAXSPLICE_FLOAT16 = 10,
  JAXSPLICE_FLOAT32 = 11,
  JAXSPLICE_FLOAT64 = 12,
  JAXSPLICE_COMPLEX64 = 15,
  JAXSPLICE_BFLOAT16 = 16,
  JAXSPLICE_COMPLEX128 = 18,
  JAXSPLICE_FLOAT8_E5M2 = 19,
  JAXSPLICE_FLOAT8_E4M3FN = 20,
  JAXSPLICE_FLOAT8_E4M3B11FNUZ = 23,
  JAXSPLICE_FLOAT8_E5M2FNUZ = 24,
  JAXSPLICE_FLOAT8_E4M3FNUZ = 25,
  JAXSPLICE_FLOAT8_E4M3 = 28,
  JAXSPLICE_FLOAT8_E3M4 = 29,
  JAXSPLICE_FLOAT8_E8M0FNU = 33
};

// What a kernel does with a parameter.
enum {
  JAXSPLICE_PARAM_IN = 0,      // reads it
  JAXSPLICE_PARAM_OUT = 1,     // writes all of it
  JAXSPLICE_PARAM_INOUT = 2,   // updates it in place: both an operand and a result
  JAXSPLICE_PARAM_STRING = 3,  // reads it: UTF-8 as rank-1 uint8, with a final NUL
  JAXSPLICE_PARAM_STATE = 4    // a module has a string, but the kernel gets the object of that name
};

typedef struct jaxsplice_param {
  uint8_t kind;
  uint8_t dtype;
  uint8_t rank;  // of one batch element
  uint8_t reserved;
} jaxsplice_param;

// One parameter over a run of batch elements. Each element is dense and row-major.
typedef struct jaxsplice_arg {
  void* data;           // the first element
  const int64_t* dims;  // the `rank` dimensions of one element
  int64_t stride;       // bytes from one element to the next; 0 when they share one value
} jaxsplice_arg;

#define JAXSPLICE_MAX_BATCH_AXES 16

// How the arrays of a batch broadcast. Axes stand innermost first, and there are none if each array
// simply has all the elements.
typedef struct jaxsplice_batch {
  uint32_t rank;
  const int64_t* dims;
  const int64_t (*strides)[JAXSPLICE_MAX_PARAMS];  // in bytes: by axis, and then by parameter
} jaxsplice_batch;

// The runtime's services. All may be called from any thread until the kernel returns.
typedef struct jaxsplice_context jaxsplice_context;
struct jaxsplice_context {
  uint32_t size;    // of this struct, in the runtime that filled it in
  uint32_t failed;  // set by `fail`; read it atomically
  void* stream;     // the device stream; null on a CPU
  // Fails the call. The first message is kept.
  void (*fail)(jaxsplice_context* self, const char* message);
  // Calls `body` on ranges that together cover [0, count), on several threads, and waits.
  void (*parallel_for)(jaxsplice_context* self, int64_t count,
                       void (*body)(void* data, int64_t begin, int64_t end), void* data);
  // Uninitialised memory, aligned to 64 bytes. Without memory, fails the call and returns null.
  void* (*scratch)(jaxsplice_context* self, size_t bytes);
  // Ends the life of all scratch memory, so that the next element can use it again.
  void (*reset_scratch)(jaxsplice_context* self);
  const jaxsplice_batch* batch;  // set whenever `stream` is
};

// The loop ignores `stride` for operands and results, so that it vectorises. The runtime then
// passes only adjacent elements. All those parameters must have rank 0.
#define JAXSPLICE_OVERLOAD_DENSE 1u
// With either of these, the loop also takes a stream. Its arrays are then in a GPU's memory, but
// not its attributes or any dimensions. A grid is called once, and follows the context's `batch`.
#define JAXSPLICE_OVERLOAD_GRID 2u
#define JAXSPLICE_OVERLOAD_LAUNCHER 4u
// The kernel has two overloads, for T as float and then as double. Its derivatives, if the library
// has them, are the overloads of the kernel "<name>__derivative", whose signature is empty.
#define JAXSPLICE_OVERLOAD_DIFFERENTIABLE 8u
// Just before `params` in memory stands a pointer to a jaxsplice_meaning for each of them.
#define JAXSPLICE_OVERLOAD_MEANINGS 16u
// It makes a state. Its first parameter is an output that holds a jaxsplice_state, and the rest are
// attributes. It is called directly, and never by a module.
#define JAXSPLICE_OVERLOAD_MAKER 32u
// With a stream and a count of 0, the loop loads its code onto the GPU, and computes nothing.
#define JAXSPLICE_OVERLOAD_LOADS 64u
// It takes a state that it may change, so two of its calls must not overlap.
#define JAXSPLICE_OVERLOAD_CHANGES_STATE 128u
#define JAXSPLICE_OVERLOAD_DERIVATIVE(method, order) \
  ((uint32_t)(method) << 8 | (uint32_t)(order) << 16)

// A derivative of order k has k slots, each with an array for every operand of type T. Its
// parameters are these groups, all of them inputs but the last group of arrays:
//
//   FORWARD:         operands, slots 1 to k, the derivative of every result
//   SWEEPS and TAPE: operands, slots 1 to k - 1, a cotangent for every result, slot k
//
// If it is a grid and has arrays to convert, an output of bytes follows, as its workspace. Then
// come the function's attributes, and one more: a uint64 for each group after the operands, with a
// bit for each parameter of the function. An array whose bit is clear is ignored, and if it is in
// slot k and has dimensions, it may be empty. A derivative that would have too many parameters has
// none.
//
// With TAPE, each array has a first axis of rows. One with a single row serves them all, or if it
// is an output, gets their sum.
enum {
  JAXSPLICE_DERIVATIVE_FORWARD = 1,  // a jvp
  JAXSPLICE_DERIVATIVE_SWEEPS = 2,   // a vjp, by forward mode
  JAXSPLICE_DERIVATIVE_TAPE = 3      // a vjp, by reverse mode
};

// One argument of the signature may take several parameters, which are then scalars.
enum {
  JAXSPLICE_FORM_PLAIN = 0,
  JAXSPLICE_FORM_FIELD = 1,  // of a struct; `text` has the names of all, separated by commas
  JAXSPLICE_FORM_KEY = 2,    // one of the two words of a Threefry key
  JAXSPLICE_FORM_STATE = 3   // `text` is the same for all parameters of one type
};

// What Python gives for a parameter.
typedef struct jaxsplice_meaning {
  uint32_t form;
  uint32_t place;  // among the parameters of its argument
  const char* text;
  const char* enumerators;  // null, or an enum's names, separated by commas
  const int64_t* values;    // one for each of those
} jaxsplice_meaning;

typedef struct jaxsplice_state {
  void* object;  // what kernels get
  void* owner;
  void (*destroy)(void* owner);
} jaxsplice_state;

// A kernel for one combination of dtypes.
typedef struct jaxsplice_overload {
  // Computes `count` batch elements. It may run on several threads at once, and must not throw.
  void (*loop)(jaxsplice_context* context, const jaxsplice_arg* args, int64_t count);
  const jaxsplice_param* params;  // operands, fresh results, then attributes
  uint32_t num_params;
  uint32_t flags;
} jaxsplice_overload;

typedef struct jaxsplice_kernel {
  const char* name;
  const char* signature;  // a NumPy gufunc signature, then optionally "; attribute, ..."
  const char* doc;        // may be null
  const jaxsplice_overload* overloads;
  uint32_t num_overloads;
  uint32_t num_attributes;
} jaxsplice_kernel;

typedef struct jaxsplice_kernel_list {
  const jaxsplice_kernel* kernel;
  const struct jaxsplice_kernel_list* next;
} jaxsplice_kernel_list;

typedef struct jaxsplice_library {
  uint32_t abi_version;  // first in every version
  const jaxsplice_kernel_list* kernels;
} jaxsplice_library;

// A shared library exports one function of this type, under this name.
typedef const jaxsplice_library* (*jaxsplice_entry_point)(void);
#define JAXSPLICE_ENTRY_POINT "jaxsplice_get_library"

#ifdef __cplusplus
}
#endif

#endif  // JAXSPLICE_ABI_H_
