// The SVGD direction: out[i] = sum_j (k score[j] + b (x[i] - x[j])) / n.
#include <atomic>
#include <thread>
#include <vector>

#include "kernel_forces.h"

namespace fastbdl {
namespace {

// A tile's turn at two blocks of rows, each of which counts the rounds that it has received. The
// turn passes on even if the tile fails, so that no thread waits for ever.
class Turn {
 public:
  Turn(std::atomic<Index>& first, std::atomic<Index>& second, Index round)
      : first_(first), second_(second), round_(round) {}
  ~Turn() {
    await();
    first_.store(round_ + 1, std::memory_order_release);
    if (&second_ != &first_) second_.store(round_ + 1, std::memory_order_release);
  }
  void await() const {
    while (first_ != round_ || second_ != round_) std::this_thread::yield();
  }

 private:
  std::atomic<Index>&first_, &second_;
  const Index round_;
};

// Each tile is computed once and serves both its rows and its columns. Round r has the tiles (p, q)
// with p + q = r modulo the number of blocks, no two of which share a block. Tiles start in order,
// and each waits for the two before it, so every row receives its terms in the same order on any
// number of threads.
void stream_direction(const Distances& distances, Side all, Kernel kernel, Output out,
                      int threads) {
  constexpr Index kRun = 64;  // rounds added one after another in float32
  const Partition blocks = streamed_blocks(all.x);
  const Index count = blocks.count;
  const float scale = 1.0f / out.rows;
  const Scratch<float> scratch(count > kRun ? out.rows * out.columns : 0);
  const Output run{scratch.data(), out.rows, out.columns, out.stride};
  std::vector<std::atomic<Index>> received(count);
  std::atomic<Index> next = 0;
  for (Index done = 0; done < count; done += kRun) {
    const Output to = done == 0 ? out : run;
    const Index tiles = std::min(kRun, count - done) * count;
    parallel_for(tiles, threads_for_pairs(all.x, threads), [&](Index) {
      const Index tile = next++, round = tile / count, p = tile % count;
      const Index q = (round + count - p) % count;
      if (p > q) return;
      const Turn turn(received[p], received[q], round);
      const Range rows = blocks[p], others = blocks[q];
      const Side first = all.rows_in(rows), second = all.rows_in(others);
      const Output first_out = to.rows_in(rows),
                   second_out = p == q ? Output{} : to.rows_in(others);
      const bool fresh = round == done;
      if (out.columns <= Forces::kFewColumns) {
        turn.await();
        few_column_forces(first, second, kernel, scale, false, first_out, second_out, fresh);
      } else {
        const KernelForces<false> forces(distances, rows, others, kernel, scale);
        turn.await();
        forces.apply(first, second, first_out, second_out, fresh);
      }
    });
    for (Index i = 0; done > 0 && i < out.rows * out.columns; ++i) out.data[i] += run.data[i];
  }
}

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
  const auto add = [&](Range rows, Range others, Range columns, bool fresh) {
    const Side part = all.columns_in(columns);
    KernelForces<false>(distances, rows, others, kernel, 1.0f / x.rows)
        .apply(part.rows_in(rows), part.rows_in(others), out.rows_in(rows).columns_in(columns), {},
               fresh);
  };
  sweep_rows(x.rows, x.rows, x.columns, threads, add);
}

const Bindings bindings([](nb::module_& module) {
  const auto arg = nb::arg();
  module.def("direction", direction, arg, arg, arg, arg, nb::arg().none(), nb::arg().noconvert(),
             arg);
});

}  // namespace
}  // namespace fastbdl
