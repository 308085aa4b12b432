// One tile's share of sum_j a[i][j] score[j] + gain b[i][j] (x[i] - y[j]).
//
// The second sum is a matrix product about a centre c: (sum_j b) (x[i] - c) - b (y - c). That
// cancels for pairs far closer to each other than to c, so those go by direct differences, and so
// does the whole tile if they are many, or if the particles have too few columns to fill a vector.
#pragma once

#include <vector>

#include "tiles.h"

namespace fastbdl {

// The particles on one side of a tile. `score` is empty where there is no first sum.
struct Side {
  Input x, score;

  Side rows_in(Range range) const {
    return {x.rows_in(range), score.data ? score.rows_in(range) : score};
  }
  Side columns_in(Range range) const {
    return {x.columns_in(range), score.data ? score.columns_in(range) : score};
  }
};

class Forces {
 public:
  static constexpr Index kFewColumns = kLanes < 8 ? 4 : kLanes == 8 ? 6 : 10;

  // The caller fills the weights, with zeros in their padding. `a` may be `b` itself, or empty.
  // `spacing` holds the pairs' squared distances or, if `is_kernel`, their RBF kernel.
  Forces(Output a, Output b, float gain, Input spacing, bool is_kernel, bool diagonal,
         Index columns);

  // Adds to, or if `fresh` overwrites, the sums of the tile's rows and, unless `column_out` is
  // empty, those of its columns. Both may be given any range of the particles' columns. With
  // `lumped`, the rows may take the first sum twice and the columns not at all, which saves a
  // product where only the dot product with the scores is wanted.
  void apply(Side rows, Side columns, Output row_out, Output column_out, bool fresh,
             bool lumped = false) const;

 private:
  enum class Method { kAcrossPairs, kProduct, kDifferences };
  struct Pair {
    std::int32_t i, j;
    float weight;
  };

  bool set_aside_close_pairs(Input spacing, bool is_kernel);
  void apply_side(Side own, Side other, const float* centre, bool transposed, float attraction,
                  Output out, bool fresh) const;

  const Output a_, b_;
  const float gain_;
  const bool diagonal_;
  Method method_;
  Index centre_ = 0;  // the column whose particle is c
  std::vector<Pair> close_;
  alignas(64) float row_mass_[kBlock], column_mass_[kBlock], self_[kBlock];
};

// Covers an (n, m) matrix of pairs with tiles, and calls add(rows, others, columns, fresh) to add a
// tile's forces on its rows, in a range of the particles' d columns. One task has all the tiles of
// a block of rows, in order, and `fresh` marks the first.
template <class Add>
void sweep_rows(Index n, Index m, Index d, int threads, Add add) {
  const Partition blocks(n, kBlock), others(m, kBlock);
  threads = threads_for(double(n) * std::max<Index>(m, 8) * (d + 8), threads);
  // Each range of columns works out the weights again, so they are as wide as balance allows.
  const Index wanted = blocks.count % threads == 0 || blocks.count >= 8 * threads ? 1 : threads;
  const Partition ranges(d, std::max<Index>(ceil_div(d, round_up(ceil_div(d, 4096), wanted)), 64));
  parallel_for(blocks.count * ranges.count, threads, [&](Index task) {
    for (Index j = 0; j < others.count; ++j) {
      add(blocks[task % blocks.count], others[j], ranges[task / blocks.count], j == 0);
    }
  });
}

}  // namespace fastbdl
