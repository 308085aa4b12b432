// One tile's share of scale * sum_j (a[i][j] score[j] + gain b[i][j] (x[i] - y[j])).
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

enum class Terms { kRepulsion, kShared, kSeparate };  // there is no a; a is b; a and b differ

class Forces {
 public:
  static constexpr Index kFewColumns = 6;

  // `across` suits up to kFewColumns columns, and serves only the repulsion on the tile's rows.
  // `diagonal` says that its rows and columns are the same particles.
  Forces(Terms terms, Index rows, Index columns, bool across, bool diagonal, float scale,
         float gain);

  // Where b is kept. Until `weigh` fills it, it may hold one of that call's inputs.
  Output storage() const { return b_; }

  // `spacing` holds the pairs' squared distances or, with IsKernel, their RBF kernel.
  // weights(i, j, count, spacings, a, b) fills a and b for a group of vectors in row i, with zeros
  // past `count` values.
  template <Terms kTerms, bool IsKernel, class Weights>
  void weigh(Input spacing, Weights weights) {
    if (method_ == Method::kProduct) choose_centre(spacing, IsKernel);
    for (Index i = 0; i < spacing.rows; ++i) {
      if (method_ == Method::kProduct) {
        weigh_row<kTerms, IsKernel, true>(i, spacing[i], weights);
      } else {
        weigh_row<kTerms, IsKernel, false>(i, spacing[i], weights);
      }
    }
  }

  // Adds to, or if `fresh` overwrites, the sums of the tile's rows and, unless `column_out` is
  // empty, those of its columns. Any range of the particles' columns may be given. With `lumped`,
  // the rows may take the first sum twice and the columns not at all, which saves a product where
  // only the dot product with the scores is wanted.
  void apply(Side rows, Side columns, Output row_out, Output column_out, bool fresh,
             bool lumped = false) const;

  // Likewise within a diagonal tile: after this, a pair's first sum goes to its later row, twice.
  void lump_diagonal();

 private:
  enum class Method { kAcrossPairs, kProduct, kDifferences };
  struct Pair {
    std::int32_t i, j;
    float weight;
  };

  // For a product, also sets close pairs aside and sums the other weights by row and by column.
  template <Terms kTerms, bool IsKernel, bool ForProduct, class Weights>
  __attribute__((noinline)) void weigh_row(Index i, const float* spacing, Weights weights) {
    float *const a_row = kTerms == Terms::kSeparate ? a_[i] : nullptr, *const b_row = b_[i];
    const float limit = ForProduct ? close_limit(spacing[centre_], IsKernel) : 0;
    Floats mass{};
    for_groups(b_.columns, [&](Index j, Index count, auto vectors) FASTBDL_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value;
      const auto each = [j](auto body) FASTBDL_LAMBDA {
        unroll<kVectors>([&](auto v) FASTBDL_LAMBDA { body(v, j + v * kLanes); });
      };
      Floats spacings[kVectors], a[kVectors], b[kVectors];
      Floats nearest = splat(IsKernel ? 0 : HUGE_VALF);
      each([&](auto v, Index at) FASTBDL_LAMBDA {
        spacings[v] = load(spacing + at, count);
        nearest = IsKernel ? max(spacings[v], nearest) : min(spacings[v], nearest);
      });
      const auto is_close = [&](Floats values) FASTBDL_LAMBDA {
        const Ints close = IsKernel ? values >= limit : values <= limit;
        return count < kLanes ? close & (lane_index() < int(count)) : close;
      };
      unsigned close[kVectors] = {};
      const bool any = ForProduct && lane_bits(is_close(nearest));
      if (__builtin_expect(any, 0)) {
        each([&](auto v, Index) FASTBDL_LAMBDA { close[v] = lane_bits(is_close(spacings[v])); });
      }
      weights(i, j, count, spacings, a, b);
      each([&](auto v, Index at) FASTBDL_LAMBDA {
        if constexpr (kTerms == Terms::kSeparate) store(a_row + at, a[v]);
        store(b_row + at, b[v]);
      });
      if constexpr (ForProduct) {
        if (__builtin_expect(any, 0)) {
          each([&](auto v, Index at) FASTBDL_LAMBDA { set_aside(i, at, close[v]); });
        }
        each([&](auto, Index at) FASTBDL_LAMBDA {
          mass += load(b_row + at);
          store(column_mass_ + at, load(column_mass_ + at) + load(b_row + at));
        });
      }
    });
    if (ForProduct) finish_row(i, sum_lanes(mass));
  }

  void choose_centre(Input spacing, bool is_kernel);
  static float close_limit(float to_centre, bool is_kernel);
  void set_aside(Index i, Index j, unsigned lanes);
  void finish_row(Index i, float mass);
  template <bool Transposed>
  void apply_side(Side own, Side other, const float* centre, float attraction, Output out,
                  bool fresh) const;

  const Terms terms_;
  const bool diagonal_;
  const float scale_, gain_;
  const Buffer a_, b_;  // a_ is empty unless the terms are separate
  Method method_;
  bool lumped_ = false;
  Index centre_ = 0;  // the column whose particle is c
  std::vector<Pair> close_;
  alignas(64) float row_mass_[kBlock], column_mass_[kBlock], self_[kBlock];
};

// Covers an (n, m) matrix of pairs with tiles, and calls add(rows, others, columns, fresh) to add a
// tile's forces on its rows, in a range of the particles' d columns. One task has all the tiles of
// a block of rows, in order, and `fresh` marks the first.
template <class Add>
void sweep_rows(Index n, Index m, Index d, int threads, Add add) {
  // Where the columns are the fewer, the threads share the rows.
  const Index least = d >= n || n < 64 ? 1 : d < 128 && n >= 256 ? 4 : 2;
  const Index strips = round_up(ceil_div(n, kBlock), least);
  const Partition blocks(n, ceil_div(n, strips), least == 1 ? 16 : 2), others(m, kBlock);
  threads = threads_for(double(n) * std::max<Index>(m, 8) * (d + 8), threads);
  // Each range of columns works out the weights again, so they are as wide as balance allows.
  const Index wanted = blocks.count % threads == 0 || blocks.count >= 8 * threads ? 1 : threads;
  const Index parts = round_up(ceil_div(d, n <= 64 ? 32768 : 4096), wanted);
  const Partition ranges(d, std::max<Index>(ceil_div(d, parts), 64));
  parallel_for(blocks.count * ranges.count, threads, [&](Index task) {
    for (Index j = 0; j < others.count; ++j) {
      add(blocks[task % blocks.count], others[j], ranges[task / blocks.count], j == 0);
    }
  });
}

}  // namespace fastbdl
