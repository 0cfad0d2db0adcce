// Kernels and FFI handlers for the tests of buffer programs.
#include <jaxsplice/kernel.h>

namespace js = jaxsplice;

template <class T>
void axpy(T a, T x, T y, T& out) {
  out = a * x + y;
}
JAXSPLICE_KERNEL(axpy, "(),(),()->()", axpy<float>, axpy<uint32_t>);

void reversed(js::In<uint32_t, 1> x, js::Out<uint32_t, 1> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[x.size() - 1 - i];
}
JAXSPLICE_KERNEL(reversed, "(n)->(n)", reversed);

void bump(js::InOut<float, 1> x, float by) {
  for (float& value : x) value += by;
}
JAXSPLICE_KERNEL(bump, "(n)->(n); by", bump);

void count_up(js::Out<int32_t, 1> y) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = static_cast<int32_t>(i);
}
JAXSPLICE_KERNEL(count_up, "->(k)", count_up);

void checked(js::Context& context, float x, float& y) {
  if (x < 0) context.fail("negative");
  y = x;
}
JAXSPLICE_KERNEL(checked, "()->()", checked);

void next_byte(int8_t x, int8_t& y) { y = x + 1; }
JAXSPLICE_KERNEL(next_byte, "()->()", next_byte);

void add_bytes(int8_t x, int8_t y, int8_t& sum) { sum = x + y; }
JAXSPLICE_KERNEL(add_bytes, "(),()->()", add_bytes);

void next_row(js::In<int8_t, 1> x, js::Out<int8_t, 1> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] + 1;
}
JAXSPLICE_KERNEL(next_row, "(n)->(n)", next_row);
