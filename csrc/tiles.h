// How the pairwise kernels cut the matrix of all pairs into tiles, and the distances within one.
#pragma once

#include <optional>

#include "gemm.h"
#include "runtime.h"

namespace fastbdl {

// Rows on each side of a tile. A float32 sum over this many terms loses at most 1e-5.
inline constexpr Index kBlock = 256;

struct Range {
  Index begin, size;
  bool operator==(const Range&) const = default;
};

// Cuts [0, total) into nearly equal parts of at most `most`, in multiples of 16.
struct Partition {
  Index total, step, count;

  Partition(Index total, Index most)
      : total(total),
        step(round_up(ceil_div(total, ceil_div(total, most)), 16)),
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

// A matrix in scratch memory whose rows are padded to whole vectors.
struct Buffer : private Scratch<float>, Output {
  using Output::data;
  using Output::operator[];

  Buffer(Index rows, Index columns)
      : Scratch(rows * stride_for(columns)),
        Output{Scratch::data(), rows, columns, stride_for(columns)} {}
  // An odd number of cache lines, so that a column does not fall into a few cache sets.
  static Index stride_for(Index columns) { return 16 * (ceil_div(columns, 16) | 1); }
};

FASTBDL_INLINE Floats finite_or_nan(Floats v) { return v + v * 0.0f; }

// out[i][j] = |x[i] - y[j]|^2 within 1e-4 of its value, or NaN if that is not finite. `out` is
// padded. With `upper`, x and y are the same rows, and only j >= i is defined.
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

  // Calls body with the tile, whose rows need not be padded.
  template <class Body>
  void with_tile(Range rows, Range columns, Body&& body) const {
    if (stored.data) return body(stored.rows_in(rows).columns_in(columns));
    const Buffer tile(rows.size, columns.size);
    distance_tile(x.rows_in(rows), x.rows_in(columns), rows == columns, tile);
    if (rows == columns) mirror(tile);
    body(tile);
  }

  const Input x, stored;
};

// Starting a thread pays from about this many multiply-adds.
inline int threads_for(double work, int threads) { return work < 3e5 ? 1 : threads; }

}  // namespace fastbdl
