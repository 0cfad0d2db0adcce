// Stencils that index their views, for the cost of checking those indices.
#include <jaxsplice/kernel.h>
namespace js = jaxsplice;

void line(js::In<float, 1> x, js::Out<float, 1> y) {
  for (int i = 2; i < x.size() - 2; ++i) {
    y[i] = 16 * (x[i - 1] + x[i + 1]) - (x[i - 2] + x[i + 2]) - 30 * x[i];
  }
}
JAXSPLICE_KERNEL(line, "(n)->(n)", line);

void grid(js::In<float, 2> x, js::Out<float, 2> y) {
  const int64_t rows = x.dim(0), columns = x.dim(1);
  for (int64_t i = 1; i < rows - 1; ++i) {
    for (int64_t j = 1; j < columns - 1; ++j) {
      y(i, j) = x(i - 1, j) + x(i + 1, j) + x(i, j - 1) + x(i, j + 1) - 4 * x(i, j);
    }
  }
}
JAXSPLICE_KERNEL(grid, "(m,n)->(m,n)", grid);
