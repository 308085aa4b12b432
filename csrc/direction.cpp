// The SVGD direction, sum_j (k score[j] + b (x[i] - x[j])) / n with b = -2 dk/dD, and the Stein
// kernel's sum, which is the same forces dotted with the scores, plus a trace.
#include "forces.h"
#include "kernel.h"

namespace fastbdl {
namespace {

// a = scale k and, for the IMQ kernel, b = scale k^3. The RBF kernel's b is a itself.
// With Trace, returns the sum of (d b - 4 D k'') / precision.
template <bool Imq, bool Trace>
double fill_weights(Input distances, Kernel kernel, float scale, Index d, Output a, Output b) {
  double trace = 0;
  for (Index i = 0; i < distances.rows; ++i) {
    Floats slopes{}, curvatures{};
    const auto step = [&, from = distances[i], a = a[i], b = b[i]](Index j, Index count)
                          FASTBDL_LAMBDA {
                            const Floats distance = load(from + j, count);
                            Floats k = Imq ? kernel.imq_of(distance) : kernel.rbf_of(distance);
                            if (count < kLanes) k = lane_index() < int(count) ? k : 0;
                            const Floats slope = Imq ? k * k * k : k;
                            store(a + j, scale * k);
                            if (Imq) store(b + j, scale * slope);
                            if (Trace) {
                              slopes += slope;
                              curvatures += (Imq ? slope * k * k : k) * distance;
                            }
                          };
    Index j = 0;
    for (; j + kLanes <= distances.columns; j += kLanes) step(j, kLanes);
    if (j < distances.columns) step(j, distances.columns - j);
    if (Trace) {
      trace += double(d) * sum_lanes(slopes) -
               (Imq ? 3.0 : 1.0) * kernel.precision * sum_lanes(curvatures);
    }
  }
  return trace;
}

// Calls body(forces, trace) for one tile, with k scaled by `scale` and b by `scale * repulsion`.
template <bool Trace, class Body>
void with_forces(const Distances& distances, Range rows, Range others, Kernel kernel, float scale,
                 float repulsion, Body body) {
  distances.with_tile(rows, others, [&](Input tile) {
    const Buffer weights((kernel.imq ? 2 : 1) * rows.size, others.size);
    const Output a = weights.rows_in({0, rows.size});
    const Output b = weights.rows_in({kernel.imq ? rows.size : 0, rows.size});
    const Index d = distances.x.columns;
    const auto fill = kernel.imq ? fill_weights<true, Trace> : fill_weights<false, Trace>;
    const double trace = kernel.precision * fill(tile, kernel, scale, d, a, b);
    body(Forces(a, b, repulsion * kernel.precision, tile, false, rows == others, d), trace);
  });
}

// Tiles of few columns are small enough to stay near L1, and few particles still give several.
Partition streamed_blocks(Input x) {
  return {x.rows, x.columns <= 16 || x.rows <= 4 * kBlock ? kBlock / 2 : kBlock};
}

int threads_for_pairs(Input x, int threads) {
  return threads_for(double(x.rows) * std::max<Index>(x.rows, 8) * (x.columns + 8), threads);
}

// Each tile is computed once and serves both its rows and its columns. Round r takes the tiles (p,
// q) with p + q = r modulo the number of blocks: no two of them share a block, so they need no
// lock, and every row receives its terms in the same order on any number of threads.
void stream_direction(const Distances& distances, Side all, Kernel kernel, Output out,
                      int threads) {
  constexpr Index kRun = 64;  // rounds added one after another in float32
  const Partition blocks = streamed_blocks(all.x);
  const Index count = blocks.count;
  const Scratch<float> scratch(count > kRun ? out.rows * out.columns : 0);
  const Output run{scratch.data(), out.rows, out.columns, out.stride};
  for (Index round = 0; round < count; ++round) {
    const Output to = round < kRun ? out : run;
    const bool fold = round >= kRun && (round % kRun == kRun - 1 || round == count - 1);
    parallel_for(count, threads_for_pairs(all.x, threads), [&](Index p) {
      const Index q = (round + count - p) % count;
      if (p > q) return;
      const Range rows = blocks[p], others = blocks[q];
      with_forces<false>(distances, rows, others, kernel, 1.0f / out.rows, 1,
                         [&](const Forces& forces, double) {
                           forces.apply(all.rows_in(rows), all.rows_in(others), to.rows_in(rows),
                                        p == q ? Output{} : to.rows_in(others), round % kRun == 0);
                         });
    });
    for (Index i = 0; fold && i < out.rows * out.columns; ++i) out.data[i] += run.data[i];
  }
}

using Particles = Array<const float, 2>;

void direction(Particles x_array, Particles score_array, double lengthscale, bool imq,
               std::optional<Particles> stored, Array<float, 2> out_array, int threads) {
  const Input x = view(x_array);
  const Side all{x, view(score_array, x.rows, x.columns)};
  const Output out = view(out_array, x.rows, x.columns);
  const Distances distances(x, stored);
  const Kernel kernel(lengthscale, imq);
  const nb::gil_scoped_release release;
  prefer_huge_pages(out.data, out_array.nbytes());
  if (!stored) return stream_direction(distances, all, kernel, out, threads);
  sweep_rows(x.rows, x.rows, x.columns, threads,
             [&](Range rows, Range others, Range columns, bool fresh) {
               with_forces<false>(distances, rows, others, kernel, 1.0f / x.rows, 1,
                                  [&](const Forces& forces, double) {
                                    const Side part = all.columns_in(columns);
                                    forces.apply(part.rows_in(rows), part.rows_in(others),
                                                 out.rows_in(rows).columns_in(columns), {}, fresh);
                                  });
             });
}

double dot(Input a, Input b) {
  double total = 0;
  for (Index i = 0; i < a.rows; ++i) {
    if (a.columns < kLanes) {
      for (Index k = 0; k < a.columns; ++k) total += double(a[i][k]) * b[i][k];
      continue;
    }
    Floats sum{};
    for (Index k = 0; k < a.columns; k += kLanes) {
      sum += load(a[i] + k, a.columns - k) * load(b[i] + k, a.columns - k);
    }
    total += sum_lanes(sum);
  }
  return total;
}

double stein_sum(Particles x_array, Particles score_array, double lengthscale, bool imq,
                 std::optional<Particles> stored, int threads) {
  const Input x = view(x_array);
  const Side all{x, view(score_array, x.rows, x.columns)};
  const Distances distances(x, stored);
  const Kernel kernel(lengthscale, imq);
  const nb::gil_scoped_release release;

  const Partition blocks = stored ? Partition(x.rows, kBlock) : streamed_blocks(x);
  const Index tiles = upper_tiles(blocks), height = blocks[0].size;
  const Index splits = !stored ? 1 : round_up(ceil_div(x.columns, 4096), tiles < 16 ? 2 : 1);
  const Partition ranges(x.columns, ceil_div(x.columns, splits));
  const auto share = [&](Index task) {
    const auto [rows, others] = upper_tile(blocks, task % tiles);
    const Range range = ranges[task / tiles];
    const bool both = rows != others;
    double total = 0;
    with_forces<true>(distances, rows, others, kernel, 1, 2,
                      [&, rows = rows, others = others](const Forces& forces, double trace) {
                        if (range.begin == 0) total = both ? 2 * trace : trace;
                        const Partition chunks(range.size, height > 64 ? 128 : 512);
                        const Buffer sums(2 * height, chunks.step);
                        for (Index c = 0; c < chunks.count; ++c) {
                          const Side part = all.columns_in(range).columns_in(chunks[c]);
                          const Output chunk = sums.columns_in({0, chunks[c].size});
                          const Output first = chunk.rows_in({0, rows.size}),
                                       second = chunk.rows_in({height, others.size});
                          forces.apply(part.rows_in(rows), part.rows_in(others), first,
                                       both ? second : Output{}, true, true);
                          total += dot(first, part.score.rows_in(rows));
                          if (both) total += dot(second, part.score.rows_in(others));
                        }
                      });
    return total;
  };
  // Shares are added in the order of their tasks, a bounded number at a time.
  const Partition waves(tiles * ranges.count, 1 << 14);
  const Scratch<double> shares(waves.step);
  double total = 0;
  for (Index w = 0; w < waves.count; ++w) {
    const Range wave = waves[w];
    parallel_for(wave.size, threads_for_pairs(x, threads),
                 [&](Index t) { shares[t] = share(wave.begin + t); });
    for (Index t = 0; t < wave.size; ++t) total += shares[t];
  }
  return total;
}

const Bindings bindings([](nb::module_& module) {
  const auto arg = nb::arg();
  module.def("direction", direction, arg, arg, arg, arg, nb::arg().none(), nb::arg().noconvert(),
             arg);
  module.def("stein_sum", stein_sum, arg, arg, arg, arg, nb::arg().none(), arg);
});

}  // namespace
}  // namespace fastbdl
