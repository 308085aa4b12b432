// A tile's kernel forces for particles of a few columns, from direct differences, one row at a time
// and all in L1. Vectors run across the other particles.
#include "kernel_forces.h"

namespace fastbdl {
namespace {

template <int D, bool Imq, bool Trace>
double run(Side rows, Side others, Kernel kernel, float scale, float gain, Output row_out,
           Output column_out, bool fresh) {
  const Index m = others.x.rows;
  alignas(64) float y[D][kStride], pull[D][kStride], column_sums[D][kStride] = {};
  transpose_rows(others.x, {y[0], D, m, kStride});
  transpose_rows(others.score, {pull[0], D, m, kStride});
  // With the scores over the gain, a force is k (pull + difference), and adders share the work.
  for (int k = 0; k < D; ++k) {
    for (Index j = 0; j < m; j += kLanes) store(pull[k] + j, load(pull[k] + j) / gain);
  }
  const auto emit = [&](float& to, float sum) { to = (fresh ? 0 : to) + sum * gain * scale; };

  double trace = 0;
  for (Index i = 0; i < rows.x.rows; ++i) {
    KernelWeights<Imq, Trace> weights{kernel, D, m, &trace};
    Floats own[D], own_pull[D], sums[D];
    unroll<D>([&](auto k) FASTBDL_LAMBDA {
      own[k] = splat(rows.x[i][k]);
      own_pull[k] = splat(rows.score[i][k] / gain);
      sums[k] = Floats{};
    });
    // Three short loops: as one, their chain of dependent steps would outrun the scheduler.
    alignas(64) float line[kStride];
#pragma GCC unroll 2
    for (Index j = 0; j < m; j += kLanes) {
      Floats squared{};
      unroll<D>([&](auto k) FASTBDL_LAMBDA {
        const Floats difference = own[k] - load(y[k] + j);
        squared += difference * difference;
      });
      store(line + j, finite_or_nan(squared));
    }
    for_groups(m, [&](Index j, Index count, auto vectors) FASTBDL_LAMBDA {
      Floats squared[vectors()], a[vectors()], b[vectors()];
      unroll<vectors>([&](auto v)
                          FASTBDL_LAMBDA { squared[v] = load(line + j + v * kLanes, count); });
      weights(i, j, count, squared, a, b);
      unroll<vectors>([&](auto v) FASTBDL_LAMBDA { store(line + j + v * kLanes, a[v]); });
    });
#pragma GCC unroll 2
    for (Index j = 0; j < m; j += kLanes) {
      const Floats a = load(line + j);
      unroll<D>([&](auto k) FASTBDL_LAMBDA {
        Floats push = own[k] - load(y[k] + j);
        if constexpr (Imq) push *= a * a;
        sums[k] += a * (load(pull[k] + j) + push);
        store(column_sums[k] + j, load(column_sums[k] + j) + a * (own_pull[k] - push));
      });
    }
    unroll<D>([&](auto k) FASTBDL_LAMBDA { emit(row_out[i][k], sum_lanes(sums[k])); });
  }
  for (Index j = 0; column_out.data && j < m; ++j) {
    for (int k = 0; k < D; ++k) emit(column_out[j][k], column_sums[k][j]);
  }
  return kernel.precision * trace;
}

}  // namespace

double few_column_forces(Side rows, Side others, Kernel kernel, float scale, bool stein,
                         Output row_out, Output column_out, bool fresh) {
  double trace = 0;
  with_constant<Forces::kFewColumns>(rows.x.columns, [&](auto d) {
    const auto chosen = kernel.imq ? (stein ? run<d, true, true> : run<d, true, false>)
                                   : (stein ? run<d, false, true> : run<d, false, false>);
    const float gain = (stein ? 2 : 1) * kernel.precision;
    trace = chosen(rows, others, kernel, scale, gain, row_out, column_out, fresh);
  });
  return trace;
}

}  // namespace fastbdl
