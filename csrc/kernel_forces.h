// The forces that a kernel k(D) exerts within a tile: k score[j] + b (x[i] - x[j]), b = -2 dk/dD.
#pragma once

#include "forces.h"
#include "kernel.h"

namespace fastbdl {

using Particles = Array<const float, 2>;

// a = k and b = k or k^3, which is the slope over the precision. With Trace, adds (d b - 4 D k'')
// over the precision to `trace`. Each row gets a fresh copy, so its two sums stay in registers.
template <bool Imq, bool Trace>
struct KernelWeights {
  Kernel kernel;
  Index d, columns;
  double* trace;
  Floats slopes{}, curvatures{};

  template <int N>
  FASTBDL_INLINE void operator()(Index, Index j, Index count, const Floats (&squared)[N],
                                 Floats (&a)[N], Floats (&b)[N]) {
    kernel.evaluate<Imq>(squared, a);
    unroll<N>([&](auto v) FASTBDL_LAMBDA {
      if (count < kLanes) a[v] = lane_index() < int(count) ? a[v] : 0;
      b[v] = Imq ? a[v] * a[v] * a[v] : a[v];
      if constexpr (Trace) {
        slopes += b[v];
        curvatures += (Imq ? b[v] * a[v] * a[v] : b[v]) * squared[v];
      }
    });
    if (Trace && j + N * kLanes >= columns) {
      *trace += double(d) * sum_lanes(slopes) -
                (Imq ? 3.0 : 1.0) * kernel.precision * sum_lanes(curvatures);
    }
  }
};

// One tile's forces, times `scale`. With Stein the repulsion counts twice, and `trace` is the
// tile's sum of d b - 4 D k''.
template <bool Stein>
struct KernelForces : Forces {
  double trace = 0;

  KernelForces(const Distances& distances, Range rows, Range others, Kernel kernel, float scale)
      : Forces(kernel.imq ? Terms::kSeparate : Terms::kShared, rows.size, others.size, false,
               rows == others, scale, (Stein ? 2 : 1) * kernel.precision) {
    const Input tile = distances.tile(rows, others, storage());
    const Index d = distances.x.columns, m = others.size;
    if (kernel.imq) {
      weigh<Terms::kSeparate, false>(tile, KernelWeights<true, Stein>{kernel, d, m, &trace});
    } else {
      weigh<Terms::kShared, false>(tile, KernelWeights<false, Stein>{kernel, d, m, &trace});
    }
    trace *= kernel.precision;
    if (Stein) lump_diagonal();
  }
};

// KernelForces and its `apply` in one, for up to Forces::kFewColumns columns. Returns the trace.
double few_column_forces(Side rows, Side others, Kernel kernel, float scale, bool stein,
                         Output row_out, Output column_out, bool fresh);

// Few particles get small tiles, so that threads have several to share.
inline Partition streamed_blocks(Input x) {
  return {x.rows, std::clamp(round_up(x.rows / 8, 32), kBlock / 2, kBlock)};
}

inline int threads_for_pairs(Input x, int threads) {
  return threads_for(double(x.rows) * std::max<Index>(x.rows, 8) * (x.columns + 8), threads);
}

}  // namespace fastbdl
