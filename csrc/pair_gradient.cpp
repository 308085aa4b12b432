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
    const Input source{matrix.data, spare.columns, spare.rows, matrix.column_stride};
    for (Index j = 0; j < source.rows; j += kLanes) {
      const Index end = std::min<Index>(j + kLanes, source.rows);
      for (Index next = end; next < std::min<Index>(end + kLanes, source.rows); ++next) {
        prefetch_row(source[next], source.columns);
      }
      transpose_block(source[j], source.stride, end - j, source.columns, spare.data + j,
                      spare.stride);
    }
    return spare;
  }
  for (Index i = 0; i < spare.rows; ++i) {
    if (matrix.column_stride == 0) {
      std::fill_n(spare[i], spare.columns, matrix(i, 0));
    } else {
      for (Index j = 0; j < spare.columns; ++j) spare[i][j] = matrix(i, j);
    }
  }
  return spare;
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

  const auto add = [&](Range rows, Range others, Range columns, bool fresh) {
    Forces forces(Terms::kRepulsion, rows.size, others.size, x.columns <= Forces::kFewColumns,
                  symmetric && rows == others, 1, gain);
    const Buffer spare(2 * rows.size, others.size);
    const auto tile = [&](Strided from, Output room) {
      return row_major(from.from(rows.begin, others.begin), room);
    };
    const Input values = tile(matrix, spare.rows_in({0, rows.size}));
    Input direct, mirrored;
    if (grad.row_stride == 0 && grad.column_stride == 0) {  // A sum's: one row stands for all.
      direct = mirrored = tile(grad, spare.rows_in({rows.size, 1}));
      direct.stride = mirrored.stride = 0;
    } else {
      direct = tile(grad, symmetric ? spare.rows_in({rows.size, rows.size}) : forces.storage());
      if (symmetric) mirrored = tile(grad.transposed(), forces.storage());
    }
    const auto weights = [=]<int N>(Index i, Index j, Index count, const Floats(&value)[N],
                                    Floats(&)[N], Floats(&b)[N]) FASTBDL_LAMBDA {
      unroll<N>([&](auto v) FASTBDL_LAMBDA {
        const Index at = j + v * kLanes;
        // These rows are far apart in memory, so the processor does not foresee the next ones.
        __builtin_prefetch(direct[i + 4] + at);
        __builtin_prefetch(values[i + 4] + at);
        Floats weight = load(direct[i] + at, count);
        if (symmetric) weight += load(mirrored[i] + at, count);
        // A NaN distance reaches every coordinate of the gradient.
        b[v] = is_kernel ? weight * value[v] : weight + 0 * value[v];
      });
    };
    if (is_kernel) {
      forces.weigh<Terms::kRepulsion, true>(values, weights);
    } else {
      forces.weigh<Terms::kRepulsion, false>(values, weights);
    }
    forces.apply({x.rows_in(rows).columns_in(columns), {}},
                 {y.rows_in(others).columns_in(columns), {}}, out.rows_in(rows).columns_in(columns),
                 {}, fresh);
  };
  sweep_rows(x.rows, y.rows, x.columns, threads, add);
}

const Bindings bindings([](nb::module_& module) {
  module.def("pair_gradient", pair_gradient, nb::arg(), nb::arg().none(), nb::arg().none(),
             nb::arg(), nb::arg(), nb::arg().noconvert(), nb::arg());
});

}  // namespace
}  // namespace fastbdl
