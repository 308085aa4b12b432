// The Stein kernel summed over all pairs: sum_i score[i].(sum_j k score[j] + 2 b (x[i] - x[j])),
// plus the trace sum_ij d b - 4 D k''.
#include "kernel_forces.h"

namespace fastbdl {
namespace {

// The sum of share(0), ..., share(tasks - 1) in that order, whichever threads compute them.
template <class Share>
double sum_in_order(Index tasks, int threads, Share share) {
  const Partition waves(tasks, 1 << 14);
  const Scratch<double> shares(waves.step);
  double total = 0;
  for (Index w = 0; w < waves.count; ++w) {
    const Range wave = waves[w];
    parallel_for(wave.size, threads, [&](Index t) { shares[t] = share(wave.begin + t); });
    for (Index t = 0; t < wave.size; ++t) total += shares[t];
  }
  return total;
}

// sum over j <= i of a[i][j] score[i].score[j] + b[i][j] (score[i] - score[j]).(x[i] - x[j]), for
// weights that are 0 above the diagonal. With few particles this beats forming their forces.
double along_columns(Side all, Input a, Input b) {
  constexpr int kRows = kRegisters / 8;
  const Index n = all.x.rows;
  double total = 0;
  for (Index i = 0; i < n; i += kRows) {
    with_constant<kRows>(n - i, [&](auto rows) FASTBDL_LAMBDA {
      Floats sum{};
      for (Index j = 0; j < i + rows; j += 2) {
        const Index others[] = {j, std::min(j + 1, n - 1)};
        Floats aligned[kRows][2] = {}, crossed[kRows][2] = {};
        for_vectors(all.x.columns, [&](Index k, Index count) FASTBDL_LAMBDA {
          unroll<rows>([&](auto r) FASTBDL_LAMBDA {
            const Floats x = load(all.x[i + r] + k, count),
                         score = load(all.score[i + r] + k, count);
            unroll<2>([&](auto c) FASTBDL_LAMBDA {
              const Floats other = load(all.score[others[c]] + k, count);
              aligned[r][c] += score * other;
              crossed[r][c] += (score - other) * (x - load(all.x[others[c]] + k, count));
            });
          });
        });
        unroll<2 * rows>([&](auto s) FASTBDL_LAMBDA {
          constexpr int r = s / 2, c = s % 2;
          sum += a[i + r][j + c] * aligned[r][c] + b[i + r][j + c] * crossed[r][c];
        });
      }
      total += sum_lanes(sum);
    });
  }
  return total;
}

template <bool Imq>
double few_particles(Side all, Input distances, Kernel kernel, int threads) {
  const Index n = all.x.rows, d = all.x.columns;
  const Buffer a(n, n + 1), b(n, n + 1);
  double trace = 0;
  parallel_for(1, 1, [&](Index) {
    for (Index i = 0; i < n; ++i) {
      KernelWeights<Imq, true> weights{kernel, d, n, &trace};
      a[i][n] = b[i][n] = 0;
      for_vectors(n, [&](Index j, Index count) FASTBDL_LAMBDA {
        Floats k[1], slope[1];
        weights(i, j, count, {load(distances[i] + j, count)}, k, slope);
        // A pair stands for its mirror image too.
        const Ints offset = lane_index() + int(j - i);
        const Floats times = offset < 0 ? 2 : offset == 0 ? splat(1) : 0;
        store(a[i] + j, times * k[0]);
        store(b[i] + j, times * kernel.precision * slope[0]);
      });
    }
  });
  const Index width = std::clamp<Index>(32768 / n, 256, 1024);
  const Partition even(d, ceil_div(d, round_up(ceil_div(d, width), 2)));
  return kernel.precision * trace + sum_in_order(even.count, threads, [&](Index block) {
           return along_columns(all.columns_in(even[block]), a, b);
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

  threads = threads_for_pairs(x, threads);
  if (stored && x.rows <= std::max<Index>(kBlock / 3, 7 * kLanes)) {
    return (imq ? few_particles<true> : few_particles<false>)(all, distances.stored, kernel,
                                                              threads);
  }
  const Partition blocks = stored ? Partition(x.rows, kBlock) : streamed_blocks(x);
  const Index tiles = upper_tiles(blocks), height = blocks[0].size;
  const Index splits = !stored ? 1 : round_up(ceil_div(x.columns, 4096), tiles < 16 ? 2 : 1);
  const Partition ranges(x.columns, ceil_div(x.columns, splits));
  const auto share = [&](Index task) {
    const auto [rows, others] = upper_tile(blocks, task % tiles);
    const Range range = ranges[task / tiles];
    const bool both = rows != others;
    std::optional<KernelForces<true>> forces;
    if (x.columns > Forces::kFewColumns) forces.emplace(distances, rows, others, kernel, 1);
    double total = 0, trace = forces && range.begin == 0 ? forces->trace : 0;
    const Partition chunks(range.size, 128);
    const Buffer sums(2 * height, chunks.step);
    for (Index c = 0; c < chunks.count; ++c) {
      const Side part = all.columns_in(range).columns_in(chunks[c]);
      const Side first = part.rows_in(rows), second = part.rows_in(others);
      const Output chunk = sums.columns_in({0, chunks[c].size});
      const Output first_out = chunk.rows_in({0, rows.size});
      const Output second_out = both ? chunk.rows_in({height, others.size}) : Output{};
      if (forces) {
        forces->apply(first, second, first_out, second_out, true, true);
      } else {
        trace = few_column_forces(first, second, kernel, 1, true, first_out, second_out, true);
      }
      total += dot(first_out, first.score) + dot(second_out, second.score);
    }
    return total + (both ? 2 : 1) * trace;
  };
  return sum_in_order(tiles * ranges.count, threads, share);
}

const Bindings bindings([](nb::module_& module) {
  const auto arg = nb::arg();
  module.def("stein_sum", stein_sum, arg, arg, arg, arg, nb::arg().none(), arg);
});

}  // namespace
}  // namespace fastbdl
