// The gradient in x of sum(grad * matrix): sum_j w[i][j] (x[i] - y[j]), with w = 2 grad for squared
// distances and w = -grad K / l^2 for the RBF kernel. Where y is x, grad's transpose is added to
// it.
#include "forces.h"

namespace fastbdl {
namespace {

using AnyStrides = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;

Strided strided(const AnyStrides& array, Index rows, Index columns) {
  require(Index(array.shape(0)) == rows && Index(array.shape(1)) == columns, "shapes differ");
  return {array.data(), array.stride(0), array.stride(1)};
}

// The corner of `matrix` that has `spare`'s shape, with contiguous rows: in place, or else in
// `spare`.
Input row_major(Strided matrix, Output spare) {
  if (matrix.column_stride == 1) return {matrix.data, spare.rows, spare.columns, matrix.row_stride};
  if (matrix.row_stride == 1) {
    transpose_block(matrix.data, matrix.column_stride, spare.columns, spare.rows, spare.data,
                    spare.stride);
    return spare;
  }
  const Index distinct = matrix.row_stride == 0 ? 1 : spare.rows;
  for (Index i = 0; i < distinct; ++i) {
    for (Index j = 0; j < spare.columns; ++j) spare[i][j] = matrix(i, j);
  }
  return {spare.data, spare.rows, spare.columns, distinct == 1 ? 0 : spare.stride};
}

void pair_gradient(Array<const float, 2> x_array, std::optional<Array<const float, 2>> y_array,
                   std::optional<double> lengthscale, AnyStrides matrix_array,
                   AnyStrides grad_array, Array<float, 2> out_array, int threads) {
  const bool symmetric = !y_array, is_kernel = lengthscale.has_value();
  const Input x = view(x_array), y = symmetric ? x : view(*y_array, y_array->shape(0), x.columns);
  const Strided matrix = strided(matrix_array, x.rows, y.rows),
                grad = strided(grad_array, x.rows, y.rows);
  const Output out = view(out_array, x.rows, x.columns);
  const float gain = is_kernel ? float(-1 / (*lengthscale * *lengthscale)) : 2;
  const nb::gil_scoped_release release;
  prefer_huge_pages(out.data, out_array.nbytes());

  sweep_rows(
      x.rows, y.rows, x.columns, threads, [&](Range rows, Range others, Range columns, bool fresh) {
        const Buffer weights(rows.size, others.size), spare(2 * rows.size, others.size);
        const auto tile = [&](Strided from, Index slot) {
          return row_major(from.from(rows.begin, others.begin),
                           spare.rows_in({slot * rows.size, rows.size}));
        };
        const Input values = tile(matrix, 0), direct = tile(grad, 1);
        const Buffer mirror_spare(symmetric ? rows.size : 0, others.size);
        const Input mirrored =
            symmetric ? row_major(grad.transposed().from(rows.begin, others.begin), mirror_spare)
                      : Input{};
        for (Index i = 0; i < rows.size; ++i) {
          for (Index j = 0; j < others.size; j += kLanes) {
            const Index count = others.size - j;
            Floats weight = load(direct[i] + j, count);
            if (symmetric) weight += load(mirrored[i] + j, count);
            // A NaN distance reaches every coordinate of the gradient.
            const Floats value = load(values[i] + j, count);
            store(weights[i] + j, is_kernel ? weight * value : weight + 0 * value);
          }
        }
        const Forces forces({}, weights, gain, values, is_kernel, symmetric && rows == others,
                            x.columns);
        forces.apply({x.rows_in(rows).columns_in(columns), {}},
                     {y.rows_in(others).columns_in(columns), {}},
                     out.rows_in(rows).columns_in(columns), {}, fresh);
      });
}

const Bindings bindings([](nb::module_& module) {
  module.def("pair_gradient", pair_gradient, nb::arg(), nb::arg().none(), nb::arg().none(),
             nb::arg(), nb::arg(), nb::arg().noconvert(), nb::arg());
});

}  // namespace
}  // namespace fastbdl
