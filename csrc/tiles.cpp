// D[i][j] = sum_k (x[i][k] - y[j][k])^2 on one tile.
//
// Columns go in blocks, and each block's share of D is made accurate on its own, so that the
// shares, all positive, can simply be added. A block is |a|^2 + |b|^2 - 2 a.b about a nearby
// centre, which is half the instructions of direct differences; the pairs for which that cancels
// are redone.
//
// The RBF kernel's relative error is D's times D / (2 l^2), and equal columns round alike, so that
// errors add up instead of averaging out. Hence sums go in short chains.
#include "tiles.h"

namespace fastbdl {
namespace {

constexpr Index kChain = 32;   // terms in a chain; twice as many where nothing cancels
constexpr Index kDepth = 256;  // columns in a block
constexpr Index kRun = 16;     // blocks that are added one after another
// Up to here, transposing costs more than it saves. On the diagonal, wide vectors also waste lanes.
constexpr Index kFewRows = kLanes == 16 ? 64 : 40, kFewDiagonalRows = kLanes == 16 ? 128 : 40;
// A block's product errs by at most 6e-7 (|a|^2 + |b|^2), so D must be this share of that sum.
constexpr float kCancellation = 1.0f / 4;

struct SquaredDifference {
  FASTBDL_INLINE Floats operator()(Floats sum, Floats a, Floats b) const {
    const Floats difference = a - b;
    return sum + difference * difference;
  }
};

// Registers: a square of sums, one side of it loaded, a row and a difference.
constexpr int kSide = kRegisters == 32 ? 4 : 3;

// Vectors run along the columns: for tiles too narrow to fill them with rows.
template <int Rows, int Others>
FASTBDL_INLINE void along_columns(Input x, Input y, Output out, Lookahead& ahead) {
  Floats sums[round_up(kSide * kSide, kLanes)] = {};
  const auto step = [&](Index k, Index count) FASTBDL_LAMBDA {
    Floats right[Others];
    unroll<Others>([&](auto j) FASTBDL_LAMBDA { right[j] = load(y[j] + k, count); });
    unroll<Rows>([&](auto i) FASTBDL_LAMBDA {
      const Floats left = load(x[i] + k, count);
      unroll<Others>([&](auto j) FASTBDL_LAMBDA {
        Floats& sum = sums[i * kSide + j];
        sum = SquaredDifference{}(sum, left, right[j]);
      });
    });
  };
  const Index whole = x.columns / kLanes * kLanes;
  ahead.interleave(x.columns / kLanes, [&](Index begin, Index end) FASTBDL_LAMBDA {
    for (Index k = begin * kLanes; k < end * kLanes; k += kLanes) step(k, kLanes);
  });
  if (whole < x.columns) step(whole, x.columns - whole);
  float totals[round_up(kSide * kSide, kLanes)];
  unroll<ceil_div(Rows * kSide, kLanes)>(
      [&](auto v) FASTBDL_LAMBDA { store(totals + v * kLanes, sum_each(sums + v * kLanes)); });
  unroll<Rows>([&](auto i) FASTBDL_LAMBDA {
    for (int j = 0; j < Others; ++j) out[i][j] += totals[i * kSide + j];
  });
}

void add_narrow(Input x, Input y, bool upper, Output out, Lookahead ahead) {
  const Index tiles = ceil_div(x.rows, kSide) * ceil_div(y.rows, kSide);
  ahead.pace(upper ? tiles / 2 + 1 : tiles, x.columns / kLanes);
  for (Index j = 0; j < y.rows; j += kSide) {
    const Index rows = upper ? std::min(j + kSide, x.rows) : x.rows;
    with_constant<kSide>(y.rows - j, [&](auto others) FASTBDL_LAMBDA {
      for (Index i = 0; i < rows; i += kSide) {
        with_constant<kSide>(rows - i, [&](auto own) FASTBDL_LAMBDA {
          along_columns<own, others>(x.rows_in({i, own}), y.rows_in({j, others}),
                                     out.rows_in({i, own}).columns_in({j, others}), ahead);
        });
      }
    });
  }
}

// The whole of a tile with so few columns that writing it is the main cost: row after row.
void fill_shallow(Input x, Input y, bool upper, Output out) {
  const Buffer columns(x.columns, y.rows);
  transpose_rows(y, columns);
  for_row_tiles(x.rows, [=, right = Input(columns)](Index row, auto height) FASTBDL_LAMBDA {
    const auto run = [&](Index j, auto vectors) FASTBDL_LAMBDA {
      gemm_tile<height, vectors>(
          0, 0, x.columns, {x[row], x.stride, 1}, right.data + j, right.stride,
          [to = out[row] + j, stride = out.stride](Index i, Index k, Floats sum)
              FASTBDL_LAMBDA { store(to + i * stride + k, finite_or_nan(sum)); },
          SquaredDifference{});
    };
    for_tile_columns(upper ? row / kLanes * kLanes : 0, y.rows, run);
  });
}

// to = from - centre, and the squared norms of its rows.
void recentre(Input from, const float* centre, Output to, float* norms) {
  for (Index i = 0; i < from.rows; ++i) {
    Floats sums[4] = {};
    for_groups(from.columns, [&, row = from[i], copy = to[i]](Index k, Index count,
                                                              auto vectors) FASTBDL_LAMBDA {
      unroll<vectors>([&](auto v) FASTBDL_LAMBDA {
        const Floats value = load(row + k + v * kLanes, count) - load(centre + k + v * kLanes);
        store(copy + k + v * kLanes, value);
        sums[v] += value * value;
      });
    });
    norms[i] = sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
  }
}

// As `gemm`, for one panel of a block, in chains. Rows from `diagonal` on skip the vectors that lie
// wholly below the diagonal.
template <class Step, class Epilogue>
void multiply_panel(Input left, Index diagonal, const float* packed, Output to, Lookahead& ahead,
                    Epilogue epilogue) {
  for_row_tiles(left.rows, [&](Index row, auto height) FASTBDL_LAMBDA {
    const Index column = std::max<Index>(row - diagonal, 0) / kLanes * kLanes;
    for (int r = 0; r < height; ++r) prefetch_row(to[row + r], kTileColumns - 15);
    with_constant<kTileVectors>(
        ceil_div(to.columns - column, kLanes), [&](auto vectors) FASTBDL_LAMBDA {
          alignas(64) float earlier[kTileRows][kTileColumns];
          Floats sums[height()][vectors()];
          const auto each = [&](auto body) FASTBDL_LAMBDA {
            unroll<height * vectors>([&](auto s) FASTBDL_LAMBDA {
              body(sums[s / vectors][s % vectors], s / vectors, s % vectors * kLanes);
            });
          };
          for (Index k = 0;; k += kChain) {
            ahead.fetch();
            each([](Floats& sum, Index, Index) FASTBDL_LAMBDA { sum = Floats{}; });
            accumulate_tile(sums, std::min(kChain, left.columns - k),
                            Fixed<kStride, 1>{left[row] + k}, packed + k * kTileColumns + column,
                            kTileColumns, Step{});
            if (k > 0) {
              each([&](Floats& sum, Index i, Index j)
                       FASTBDL_LAMBDA { sum += load(earlier[i] + j); });
            }
            if (k + kChain >= left.columns) break;
            each([&](Floats sum, Index i, Index j) FASTBDL_LAMBDA { store(earlier[i] + j, sum); });
          }
          each([&](Floats sum, Index i, Index j)
                   FASTBDL_LAMBDA { epilogue(row + i, column + j, sum); });
        });
  });
}

// Goes through y in panels as wide as a register tile. Once many pairs of a panel have cancelled,
// `centred` turns false, and the rest of the tile goes straight to differences.
void add_block(Input x, Input y, bool upper, bool first, bool& centred, Output out,
               Lookahead ahead) {
  alignas(64) float centre[kDepth], packed[kDepth * kTileColumns];
  alignas(64) float x_norms[kBlock + kTileColumns] = {}, y_norms[kTileColumns] = {};
  const Buffer left(x.rows, x.columns, kStride), right(kTileColumns, x.columns, kStride);
  if (centred) {
    // The median of three rows: as near as any particle, and never an outlier.
    for_vectors(x.columns, [&](Index k, Index count) {
      const Floats a = load(y[0] + k, count), b = load(y[y.rows / 2] + k, count);
      store(centre + k, max(min(a, b), min(max(a, b), load(y[y.rows - 1] + k, count))));
    });
    recentre(x, centre, left, x_norms);
  } else {
    copy_rows(x, left);
  }
  const Index tiles = ceil_div(x.rows, kTileRows) * ceil_div(y.rows, kTileColumns);
  ahead.pace((upper ? tiles / 2 : tiles) * ceil_div(x.columns, kChain), 1);

  for (Index begin = 0; begin < y.rows; begin += kTileColumns) {
    const Range panel{begin, std::min<Index>(kTileColumns, y.rows - begin)};
    const Index rows = upper ? begin + panel.size : x.rows;
    const Index diagonal = upper ? begin : rows;
    const Input own = left.rows_in({0, rows});
    const Output to = out.columns_in(panel);
    const auto add = [to, first](Index i, Index j, Floats share) FASTBDL_LAMBDA {
      store(to[i] + j, finite_or_nan(first ? share : share + load(to[i] + j)));
    };
    const auto by_differences = [&](auto epilogue) {
      transpose_block(y[begin], y.stride, panel.size, y.columns, packed, kTileColumns);
      multiply_panel<SquaredDifference>(own, diagonal, packed, to, ahead, epilogue);
    };
    if (!centred) {
      by_differences(add);
      continue;
    }

    if (!upper) recentre(y.rows_in(panel), centre, right, y_norms);
    const float* norms = upper ? x_norms + begin : y_norms;
    transpose_block(upper ? left[begin] : right.data, left.stride, panel.size, x.columns, packed,
                    kTileColumns);
    std::uint16_t cancelled[kBlock][kTileVectors] = {};
    Index redo = 0;
    const auto add_if_sound = [&, add, norms](Index i, Index j, Floats dot) FASTBDL_LAMBDA {
      const Floats sum = x_norms[i] + load(norms + j);
      Floats share = sum - 2 * dot;
      const Ints sound = share - kCancellation * sum >= 0;
      if (__builtin_expect(lane_bits(sound) != (1u << kLanes) - 1, 0)) {
        const Ints column = lane_index() + int(j);
        Ints wanted = column < int(panel.size);
        // A row's distance to itself is 0, unless the row is not finite.
        if (upper) wanted &= (column > int(i - begin)) | (share * 0 != 0);
        cancelled[i][j / kLanes] = lane_bits(wanted & ~sound);
        redo += __builtin_popcount(cancelled[i][j / kLanes]);
        share = sound ? share : 0;
      }
      add(i, j, share);
    };
    multiply_panel<Product>(own, diagonal, packed, to, ahead, add_if_sound);
    if (redo > rows * panel.size / 8) {
      centred = false;
      copy_rows(x, left);
      by_differences([&](Index i, Index j, Floats share) FASTBDL_LAMBDA {
        const Ints redone = (int(cancelled[i][j / kLanes]) >> lane_index() & 1) != 0;
        store(to[i] + j, finite_or_nan(load(to[i] + j) + (redone ? share : 0)));
      });
      continue;
    }
    for (Index i = 0; redo > 0; ++i) {
      for (int v = 0; v < kTileVectors; ++v) {
        for (unsigned bits = cancelled[i][v]; bits; bits &= bits - 1, --redo) {
          const Index j = v * kLanes + __builtin_ctz(bits);
          to[i][j] = finite_or_nan(to[i][j] + distance(x[i], y[begin + j], x.columns));
        }
      }
    }
  }
}

}  // namespace

float distance(const float* a, const float* b, Index columns) {
  Floats sum{};
  for_vectors(columns, [&](Index k, Index count) FASTBDL_LAMBDA {
    sum = SquaredDifference{}(sum, load(a + k, count), load(b + k, count));
  });
  return sum_lanes(sum);
}

void distance_tile(Input x, Input y, bool upper, Output out) {
  const Index padded = round_up(y.rows, kLanes);
  const auto set_each = [&](auto body) {
    for (Index i = 0; i < x.rows; ++i) {
      for (Index j = upper ? i / kLanes * kLanes : 0; j < padded; j += kLanes) {
        store(out[i] + j, body(i, j));
      }
    }
  };
  if (x.columns <= kShallow) return fill_shallow(x, y, upper, out);
  const bool narrow = x.columns > 8 * kLanes + 2 * std::min(x.rows, y.rows) &&
                      (y.rows <= (upper ? kFewDiagonalRows : kFewRows) || x.rows <= 8);
  const Index depth = narrow ? 2 * kChain * kLanes : kDepth;
  if (x.columns > kRun * depth) {
    const Index half = round_up(x.columns / 2, depth);
    const Range head{0, half}, tail{half, x.columns - half};
    const Buffer rest(x.rows, y.rows);
    distance_tile(x.columns_in(head), y.columns_in(head), upper, out);
    distance_tile(x.columns_in(tail), y.columns_in(tail), upper, rest);
    set_each([&](Index i, Index j) { return finite_or_nan(load(out[i] + j) + load(rest[i] + j)); });
    return;
  }

  bool centred = std::min(x.rows, y.rows) > 32;
  if (narrow) set_each([](Index, Index) { return Floats{}; });
  const Partition blocks(x.columns, depth);
  for (Index b = 0; b < blocks.count; ++b) {
    const Input left = x.columns_in(blocks[b]), right = y.columns_in(blocks[b]);
    Lookahead ahead;
    if (b + 1 < blocks.count && (Lookahead::pays(x) || Lookahead::pays(y))) {
      ahead = {{x.columns_in(blocks[b + 1]), upper ? Input{} : y.columns_in(blocks[b + 1])}};
    }
    if (narrow) {
      add_narrow(left, right, upper, out, ahead);
    } else {
      add_block(left, right, upper, b == 0, centred, out, ahead);
    }
  }
  if (narrow) set_each([&](Index i, Index j) { return finite_or_nan(load(out[i] + j)); });
}

void mirror(Output tile) {
  for (Index i = 0; i < tile.rows; i += kLanes) {
    const Index size = std::min<Index>(kLanes, tile.rows - i);
    transpose_block(tile.data + i, tile.stride, i, size, tile[i], tile.stride);
    for (Index row = i + 1; row < i + size; ++row) {
      for (Index j = i; j < row; ++j) tile[row][j] = tile[j][row];
    }
  }
}

}  // namespace fastbdl
