// The batch of one kernel call: the leading dimensions of its arrays, broadcast together.
#ifndef JAXSPLICE_RUNTIME_BATCH_H_
#define JAXSPLICE_RUNTIME_BATCH_H_

#include "jaxsplice/abi.h"
#include "runtime/execution.h"
#include "runtime/kernel_context.h"

namespace jaxsplice::runtime {

// A kernel's overload, and the slices that it is called with.
struct KernelCall {
  const char* name;
  const jaxsplice_overload* overload;
  const Operand* operands;  // one for each parameter
  uint32_t num_arrays;      // the parameters that are not attributes
  uint32_t result;          // a written parameter; its leading dimensions are the batch
  uint64_t overwritten;     // bit i: a dense loop's operand i is the same slice as a result
  const jaxsplice_kernel* kernel = nullptr;
  bool serial = false;
};

class Batch {
 public:
  explicit Batch(const KernelCall& call) : call_(call) {}

  // Fails if the arrays do not broadcast to the shape of the results.
  bool plan(const Array* buffers, Error& error);

  int64_t size() const { return size_; }
  // Whether one call of the loop with args() computes all of it.
  bool is_plain() const { return rank_ == 0; }
  const jaxsplice_arg* args() const { return args_; }
  jaxsplice_batch axes() const { return {rank_, dims_, strides_}; }

  // Runs the kernel over elements [begin, end) in row-major order, until `context` fails.
  void run(KernelContext* context, int64_t begin, int64_t end) const {
    context->run_foreign([&] {
      if (rank_ == 0 && begin == 0) return call_.overload->loop(context, args_, end);
      run_part(context, begin, end);
    });
  }

 private:
  // After neighbours that every array walks alike have been merged.
  static constexpr uint32_t kMaxAxes = JAXSPLICE_MAX_BATCH_AXES;

  class Cursor;

  bool plan_broadcast(const Array* buffers, const Array& shape, Error& error);
  void run_part(jaxsplice_context* context, int64_t begin, int64_t end) const;
  void run_strided(jaxsplice_context* context, int64_t begin, int64_t end) const;
  void run_tiled(jaxsplice_context* context, int64_t begin, int64_t end) const;
  void gather(uint32_t param, Cursor cursor, int64_t count, char* tile) const;

  const KernelCall& call_;
  int64_t size_;
  jaxsplice_arg args_[JAXSPLICE_MAX_PARAMS];  // at element 0; the stride is an element's size

  // Axes stand innermost first. There are none if no array is broadcast or overwritten.
  uint32_t rank_;
  int64_t dims_[kMaxAxes];
  int64_t strides_[kMaxAxes][JAXSPLICE_MAX_PARAMS];  // in bytes
  uint64_t broadcast_;                               // bit i: parameter i is, or is overwritten
};

}  // namespace jaxsplice::runtime

#endif  // JAXSPLICE_RUNTIME_BATCH_H_
