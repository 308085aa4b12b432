// Forces and counts over the pairs between two blocks of particles.
#include <nanobind/stl/pair.h>

#include <atomic>

#include "kernel_forces.h"

namespace fastbdl {
namespace {

// Adds one tile's forces to both of its sides.
template <bool Imq>
void add_tile(Side rows, Side others, Kernel kernel, float scale, Output row_out,
              Output column_out) {
  constexpr Terms kTerms = Imq ? Terms::kSeparate : Terms::kShared;
  Forces forces(kTerms, rows.x.rows, others.x.rows, false, false, scale, kernel.precision);
  distance_tile(rows.x, others.x, false, forces.storage());
  forces.weigh<kTerms, false>(
      forces.storage(), KernelWeights<Imq, false>{kernel, rows.x.columns, others.x.rows, nullptr});
  forces.apply(rows, others, row_out, column_out, false);
}

// Round r takes the tiles (p, p + r modulo the larger count): no two of them share a block.
void cross_forces(Particles x_array, Particles x_score, Particles y_array, Particles y_score,
                  double lengthscale, bool imq, float scale, Array<float, 2> x_out_array,
                  Array<float, 2> y_out_array, int threads) {
  const Input x = view(x_array), y = view(y_array, y_array.shape(0), x.columns);
  const Side left{x, view(x_score, x.rows, x.columns)}, right{y, view(y_score, y.rows, x.columns)};
  const Output x_out = view(x_out_array, x.rows, x.columns),
               y_out = view(y_out_array, y.rows, x.columns);
  const Kernel kernel(lengthscale, imq);
  const nb::gil_scoped_release release;
  const Partition x_blocks = streamed_blocks(x), y_blocks = streamed_blocks(y);
  const Index rounds = std::max(x_blocks.count, y_blocks.count);
  threads = threads_for(double(x.rows) * y.rows * (x.columns + 8), threads);
  for (Index round = 0; round < rounds; ++round) {
    parallel_for(x_blocks.count, threads, [&](Index p) {
      const Index q = (p + round) % rounds;
      if (q >= y_blocks.count) return;
      const Side rows = left.rows_in(x_blocks[p]), others = right.rows_in(y_blocks[q]);
      const Output row_out = x_out.rows_in(x_blocks[p]), column_out = y_out.rows_in(y_blocks[q]);
      if (x.columns <= Forces::kFewColumns) {
        few_column_forces(rows, others, kernel, scale, false, row_out, column_out, false);
      } else {
        (imq ? add_tile<true> : add_tile<false>)(rows, others, kernel, scale, row_out, column_out);
      }
    });
  }
}

// Writes the tile's values that are neither below `low` nor above `high` from `end` on, and
// returns how many are below.
Index sift(Input tile, bool upper, float low, float high, float*& end) {
  float* next = end;
  Ints below{};
  for (Index i = 0; i < tile.rows; ++i) {
    const Index skipped = upper ? i + 1 : 0;
    const auto step = [&, row = tile[i] + skipped](Index j, Index count, auto vectors)
                          FASTBDL_LAMBDA {
                            Floats values[vectors()];
                            unsigned marks[vectors()];
                            unroll<vectors>([&](auto v) FASTBDL_LAMBDA {
                              values[v] = load(row + j + v * kLanes, count);
                              if (count < kLanes)
                                values[v] = lane_index() < int(count) ? values[v] : HUGE_VALF;
                              below -= values[v] < low;
                              marks[v] = lane_bits(~((values[v] < low) | (values[v] > high)));
                            });
                            unroll<vectors>([&](auto v) FASTBDL_LAMBDA {
                              store_marked(next, values[v], marks[v]);
                              next += __builtin_popcount(marks[v]);
                            });
                          };
    for_groups(tile.columns - skipped, step);
  }
  end = next;
  return Index(sum_lanes(to_floats(below)));
}

// Returns the number of distances below `low`, and the number that it wrote to `out`.
std::pair<Index, Index> bracket_distances(Particles x_array, std::optional<Particles> y_array,
                                          float low, float high, Array<float, 1> out, int threads) {
  const Input x = view(x_array), y = y_array ? view(*y_array, y_array->shape(0), x.columns) : x;
  require(Index(out.shape(0)) >= x.rows * y.rows, "there is no room for all the distances");
  require(high < HUGE_VALF, "the bracket must be finite");
  const nb::gil_scoped_release release;
  const Index most = x.columns < 32 ? kBlock / 2 : kBlock;
  const Partition x_blocks(x.rows, most), y_blocks(y.rows, most);
  std::atomic<Index> below = 0, inside = 0;
  threads = threads_for(double(x.rows) * y.rows * (x.columns + 8), threads);
  parallel_for(x_blocks.count * y_blocks.count, threads, [&](Index task) {
    const Range rows = x_blocks[task / y_blocks.count], others = y_blocks[task % y_blocks.count];
    if (!y_array && rows.begin > others.begin) return;
    const bool upper = !y_array && rows == others;
    const Buffer tile(rows.size, others.size);
    distance_tile(x.rows_in(rows), y.rows_in(others), upper, tile);
    const Scratch<float> found(rows.size * others.size + kLanes);
    float* end = found.data();
    below += sift(tile, upper, low, high, end);
    std::copy(found.data(), end, out.data() + inside.fetch_add(end - found.data()));
  });
  return {below, inside};
}

const Bindings bindings([](nb::module_& module) {
  const auto arg = nb::arg();
  const auto out = nb::arg().noconvert();
  module.def("cross_forces", cross_forces, arg, arg, arg, arg, arg, arg, arg, out, out, arg);
  module.def("bracket_distances", bracket_distances, arg, nb::arg().none(), arg, arg, out, arg);
});

}  // namespace
}  // namespace fastbdl
