// D[i][j] = sum_k (x[i][k] - y[j][k])^2 on one tile.
//
// Columns go in blocks, and each block's share of D is made accurate on its own, so that the
// shares, all positive, can simply be added. A block is |a|^2 + |b|^2 - 2 a.b about a nearby
// centre, which is half the instructions of direct differences; the pairs for which that cancels
// are redone.
#include "tiles.h"

namespace fastbdl {
namespace {

constexpr Index kDepth = 256;        // columns in a block
constexpr Index kRun = 32 * kDepth;  // columns whose blocks are added one after another
constexpr Index kFewRows = 64;       // up to here, transposing costs more than it saves
// A block's product errs by at most 1e-5 (|a|^2 + |b|^2), so D must be this share of that sum.
constexpr float kCancellation = 1.0f / 4;

struct SquaredDifference {
  FASTBDL_INLINE Floats operator()(Floats sum, Floats a, Floats b) const {
    const Floats difference = a - b;
    return sum + difference * difference;
  }
};

// Vectors run along the columns: for tiles too narrow to fill them with rows.
template <int Rows, int Others>
FASTBDL_INLINE void along_columns(const float* x, Index x_stride, const float* y, Index y_stride,
                                  Index columns, float* out, Index out_stride) {
  Floats sums[Rows * Others];
  unroll<Rows * Others>([&](auto s) FASTBDL_LAMBDA { sums[s] = Floats{}; });
  const auto step = [&](Index k, Index count) FASTBDL_LAMBDA {
    Floats right[Others];
    unroll<Others>([&](auto j) FASTBDL_LAMBDA { right[j] = load(y + j * y_stride + k, count); });
    unroll<Rows>([&](auto i) FASTBDL_LAMBDA {
      const Floats left = load(x + i * x_stride + k, count);
      unroll<Others>([&](auto j) FASTBDL_LAMBDA {
        sums[i * Others + j] = SquaredDifference{}(sums[i * Others + j], left, right[j]);
      });
    });
  };
  Index k = 0;
  for (; k + kLanes <= columns; k += kLanes) step(k, kLanes);
  if (k < columns) step(k, columns - k);
  unroll<Rows * Others>([&](auto s) FASTBDL_LAMBDA {
    out[s / Others * out_stride + s % Others] += sum_lanes(sums[s]);
  });
}

void add_narrow(Input x, Input y, bool upper, Output out) {
  constexpr int kRows = kRegisters / 8;
  for (Index j = 0; j < y.rows; j += 4) {
    const Index rows = upper ? std::min(j + 4, x.rows) : x.rows;
    with_constant<4>(y.rows - j, [&](auto others) FASTBDL_LAMBDA {
      for (Index i = 0; i < rows; i += kRows) {
        with_constant<kRows>(rows - i, [&](auto own) FASTBDL_LAMBDA {
          along_columns<own, others>(x[i], x.stride, y[j], y.stride, x.columns, out[i] + j,
                                     out.stride);
        });
      }
    });
  }
}

// The whole of a tile with so few columns that writing it is the main cost: row after row.
void fill_shallow(Input x, Input y, bool upper, Output out) {
  const Buffer columns(x.columns, y.rows);
  transpose_block(y.data, y.stride, y.rows, y.columns, columns.data, columns.stride);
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

// Goes through y in panels as wide as a register tile. Once many pairs of a panel have cancelled,
// `centred` turns false, and the rest of the tile goes straight to differences.
void add_block(Input x, Input y, bool upper, bool first, bool& centred, Output out) {
  alignas(64) float centre[kDepth], packed[kDepth * kTileColumns];
  alignas(64) float x_norms[kBlock + kTileColumns] = {}, y_norms[kTileColumns] = {};
  const Buffer left(centred ? x.rows : 0, x.columns, kStride),
      right(kTileColumns, x.columns, kStride);
  if (centred) {
    // The median of three rows: as near as any particle, and never an outlier.
    for_vectors(x.columns, [&](Index k, Index count) {
      const Floats a = load(y[0] + k, count), b = load(y[y.rows / 2] + k, count);
      store(centre + k, max(min(a, b), min(max(a, b), load(y[y.rows - 1] + k, count))));
    });
    recentre(x, centre, left, x_norms);
  }

  for (Index begin = 0; begin < y.rows; begin += kTileColumns) {
    const Range panel{begin, std::min<Index>(kTileColumns, y.rows - begin)};
    const Index rows = upper ? begin + panel.size : x.rows;
    const Output to = out.columns_in(panel);
    const auto prefetch = [to](Index i, Index, int height) FASTBDL_LAMBDA {
      for (int r = 0; r < height; ++r) prefetch_row(to[i + r], kTileColumns - 15);
    };
    const auto add = [to, first](Index i, Index j, Floats share) FASTBDL_LAMBDA {
      store(to[i] + j, finite_or_nan(first ? share : share + load(to[i] + j)));
    };
    const auto by_differences = [&](auto epilogue) {
      transpose_block(y[begin], y.stride, panel.size, y.columns, packed, kTileColumns);
      gemm(rows, panel.size, x.columns, {x.data, x.stride, 1}, packed, kTileColumns, epilogue,
           SquaredDifference{}, prefetch);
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
    gemm(rows, panel.size, x.columns, Fixed<kStride, 1>{left.data}, packed, kTileColumns,
         add_if_sound, Product{}, prefetch);
    if (redo > rows * panel.size / 8) {
      centred = false;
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
  float sum = 0;
  along_columns<1, 1>(a, 0, b, 0, columns, &sum, 0);
  return sum;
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
  if (x.columns > kRun) {
    const Index half = round_up(x.columns / 2, kDepth);
    const Range head{0, half}, tail{half, x.columns - half};
    const Buffer rest(x.rows, y.rows);
    distance_tile(x.columns_in(head), y.columns_in(head), upper, out);
    distance_tile(x.columns_in(tail), y.columns_in(tail), upper, rest);
    set_each([&](Index i, Index j) { return finite_or_nan(load(out[i] + j) + load(rest[i] + j)); });
    return;
  }
  if (x.columns <= kShallow) return fill_shallow(x, y, upper, out);

  const bool narrow =
      x.columns > 8 * kLanes + 2 * std::min(x.rows, y.rows) && (y.rows <= kFewRows || x.rows <= 8);
  bool centred = std::min(x.rows, y.rows) > 32;
  if (narrow) set_each([](Index, Index) { return Floats{}; });
  const Partition blocks(x.columns, narrow ? 128 * kLanes : kDepth);
  for (Index b = 0; b < blocks.count; ++b) {
    const Input left = x.columns_in(blocks[b]), right = y.columns_in(blocks[b]);
    if (narrow) {
      add_narrow(left, right, upper, out);
    } else {
      add_block(left, right, upper, b == 0, centred, out);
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
