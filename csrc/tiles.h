// How the pairwise kernels cut the matrix of all pairs into tiles, and the distances within one.
#pragma once

#include <optional>

#include "gemm.h"
#include "runtime.h"

namespace fastbdl {

// Rows on each side of a tile. A float32 sum over this many terms loses at most 1e-5.
inline constexpr Index kBlock = 256;

// Up to this many columns, distances are direct differences: centring would cost more than it
// saves.
inline constexpr Index kShallow = 24;

struct Range {
  Index begin, size;
  bool operator==(const Range&) const = default;
};

// Cuts [0, total) into nearly equal parts of at most `most`, in multiples of `unit`.
struct Partition {
  Index total, step, count;

  Partition(Index total, Index most, Index unit = 16)
      : total(total),
        step(round_up(ceil_div(total, ceil_div(total, most)), unit)),
        count(ceil_div(total, step)) {}
  Range operator[](Index part) const { return {part * step, std::min(step, total - part * step)}; }
};

// The tiles on and above the diagonal, numbered column by column.
inline Index upper_tiles(const Partition& blocks) { return blocks.count * (blocks.count + 1) / 2; }
inline std::pair<Range, Range> upper_tile(const Partition& blocks, Index tile) {
  const Index column = Index((std::sqrt(8.0 * tile + 1) - 1) / 2);
  return {blocks[tile - column * (column + 1) / 2], blocks[column]};
}

// A row-major matrix, or a part of one.
template <class T>
struct View {
  T* data = nullptr;
  Index rows = 0, columns = 0, stride = 0;

  T* operator[](Index row) const { return data + row * stride; }
  View rows_in(Range range) const { return {(*this)[range.begin], range.size, columns, stride}; }
  View columns_in(Range range) const { return {data + range.begin, rows, range.size, stride}; }
  operator View<const float>() const { return {data, rows, columns, stride}; }
};
using Input = View<const float>;
using Output = View<float>;

template <class T>
View<T> view(const Array<T, 2>& array) {
  const Index rows = array.shape(0), columns = array.shape(1);
  require(rows > 0 && columns > 0, "an array is empty");
  return {array.data(), rows, columns, columns};
}

template <class T>
View<T> view(const Array<T, 2>& array, Index rows, Index columns) {
  require(Index(array.shape(0)) == rows && Index(array.shape(1)) == columns, "shapes differ");
  return view(array);
}

// Calls body(k, count) for each vector of a row, with a constant count for the whole ones.
template <class Body>
FASTBDL_INLINE void for_vectors(Index columns, Body&& body) {
  Index k = 0;
  for (; k + kLanes <= columns; k += kLanes) body(k, kLanes);
  if (k < columns) body(k, columns - k);
}

// Calls body(j, count, vectors) along a row: for groups of four whole vectors, then for single
// ones. `vectors` is a compile-time constant, and `count` is the number of values in each.
template <class Body>
FASTBDL_INLINE void for_groups(Index columns, Body&& body) {
  Index j = 0;
  for (; j + 4 * kLanes <= columns; j += 4 * kLanes)
    body(j, kLanes, std::integral_constant<int, 4>{});
  for (; j < columns; j += kLanes) body(j, columns - j, std::integral_constant<int, 1>{});
}

// Calls body(j, vectors) for the register tiles that cover the columns [begin, end).
template <class Body>
FASTBDL_INLINE void for_tile_columns(Index begin, Index end, Body&& body) {
  for (Index j = begin; j < end; j += kTileColumns) {
    with_constant<kTileVectors>(ceil_div(end - j, kLanes),
                                [&](auto vectors) FASTBDL_LAMBDA { body(j, vectors); });
  }
}

// Rows of a large matrix are too far apart for the processor to foresee the next one.
FASTBDL_INLINE void prefetch_row(const float* row, Index columns) {
  for (Index k = 0; k < columns + 15; k += 16) __builtin_prefetch(row + k);
}

// Fetches the blocks that come next into the cache, a few lines at a time, while this one is
// multiplied. Lines asked for all at once would stall the processor as the loads themselves do.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(std::array<Input, 4> blocks) : blocks_(blocks) {}

  // Whether the whole rows that this is a part of outgrow a core's own cache.
  static bool pays(Input part) { return part.rows * part.stride >= 1 << 19; }

  // Spreads the blocks over `tiles` loops of `depth` steps.
  void pace(Index tiles, Index depth) {
    Index lines = 0;
    for (const Input& block : blocks_) lines += block.rows * ceil_div(block.columns + 15, 16);
    rate_ = ceil_div(lines, std::max<Index>(tiles * ceil_div(depth, kSteps), 1));
  }

  // One such loop: calls body(begin, end) on stretches of [0, depth), and fetches between them.
  template <class Body>
  FASTBDL_INLINE void interleave(Index depth, Body&& body) {
    if (rate_ == 0) return body(0, depth);
    for (Index begin = 0; begin < depth; begin += kSteps) {
      fetch();
      body(begin, std::min(begin + kSteps, depth));
    }
  }

  FASTBDL_INLINE void fetch() {
    for (Index wanted = rate_; wanted > 0;) {
      if (left_ == 0 && !next_row()) return;
      const Index lines = std::min(wanted, left_);
      for (Index line = 0; line < lines; ++line) __builtin_prefetch(at_ + 16 * line, 0, 2);
      at_ += 16 * lines, left_ -= lines, wanted -= lines;
    }
  }

 private:
  static constexpr Index kSteps = 8;

  FASTBDL_INLINE bool next_row() {
    for (; block_ < blocks_.size(); ++block_, row_ = 0) {
      if (row_ == blocks_[block_].rows) continue;
      at_ = blocks_[block_][row_++];
      left_ = ceil_div(blocks_[block_].columns + 15, 16);
      return true;
    }
    rate_ = 0;
    return false;
  }

  std::array<Input, 4> blocks_{};
  std::size_t block_ = 0;
  const float* at_ = nullptr;
  Index row_ = 0, left_ = 0, rate_ = 0;
};

inline void copy_rows(Input from, Output to) {
  for (Index i = 0; i < from.rows; ++i) {
    for_vectors(from.columns, [source = from[i], row = to[i]](Index k, Index count) FASTBDL_LAMBDA {
      store(row + k, load(source + k, count), count);
    });
  }
}

// to = the transpose of `from`, with rows zero-padded to whole vectors.
inline void transpose_rows(Input from, Output to) {
  if (from.columns > kLanes / 4) {
    return transpose_block(from.data, from.stride, from.rows, from.columns, to.data, to.stride);
  }
  for (Index k = 0; k < from.columns; ++k) {
    store(to[k] + (from.rows - 1) / kLanes * kLanes, Floats{});
#pragma GCC unroll 4
    for (Index i = 0; i < from.rows; ++i) to[k][i] = from[i][k];
  }
}

// A matrix in scratch memory whose rows are padded to whole vectors.
struct Buffer : private Scratch<float>, Output {
  using Output::data;
  using Output::operator[];

  Buffer(Index rows, Index columns, Index stride)
      : Scratch(rows * stride), Output{Scratch::data(), rows, columns, stride} {}
  // An odd number of cache lines, so that a column does not fall into a few cache sets.
  Buffer(Index rows, Index columns) : Buffer(rows, columns, 16 * (ceil_div(columns, 16) | 1)) {}
};

// The stride of a product's left side, whatever its size, so that the compiler knows it.
inline constexpr Index kStride = kBlock + 16;

template <class T>
FASTBDL_INLINE T finite_or_nan(T v) {
  return v + v * 0.0f;
}

// out[i][j] = |x[i] - y[j]|^2 within about 2e-6 of its value, or NaN if that is not finite. `out`
// is padded. With `upper`, x and y are the same rows, and only j >= i is defined.
void distance_tile(Input x, Input y, bool upper, Output out);

// Copies a padded square tile's upper triangle onto its lower one.
void mirror(Output tile);

// |a - b|^2, summed plainly: for a few hundred columns, or where an estimate serves.
float distance(const float* a, const float* b, Index columns);

// Tiles of the particles' distances: read from a stored matrix, or else computed.
class Distances {
 public:
  Distances(Input x, const std::optional<Array<const float, 2>>& stored)
      : x(x), stored(stored ? view(*stored, x.rows, x.rows) : Input{}) {}

  // The stored tile, whose rows are not padded, or else `spare`, filled.
  Input tile(Range rows, Range columns, Output spare) const {
    if (stored.data) return stored.rows_in(rows).columns_in(columns);
    distance_tile(x.rows_in(rows), x.rows_in(columns), rows == columns, spare);
    if (rows == columns) mirror(spare);
    return spare;
  }

  const Input x, stored;
};

// Starting a thread pays from about this many multiply-adds.
inline int threads_for(double work, int threads) { return work < 3e5 ? 1 : threads; }

}  // namespace fastbdl
