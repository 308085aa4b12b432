// D[i][j] = sum_k (x[i][k] - y[j][k])^2 on one tile.
//
// Columns go in blocks, and each block's share of D is made accurate on its own, so that the
// shares, all positive, can simply be added. A block is |a|^2 + |b|^2 - 2 a.b about a nearby
// centre, which is half the instructions of direct differences; the pairs for which that cancels
// are redone.
#include "tiles.h"

namespace fastbdl {
namespace {

constexpr Index kDepth = 256;         // columns in a block
constexpr Index kRun = 32 * kDepth;   // columns whose blocks are added one after another
constexpr Index kDirectColumns = 24;  // up to here, centring costs more than it saves
constexpr Index kFewRows = 3 * kLanes / 2;
// A block's product errs by at most 1e-5 (|a|^2 + |b|^2), so D must be this share of that sum.
constexpr float kCancellation = 1.0f / 8;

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
  for (Index j = 0; j < y.rows; j += 4) {
    const Index rows = upper ? std::min(j + 4, x.rows) : x.rows;
    with_constant<4>(y.rows - j, [&](auto others) FASTBDL_LAMBDA {
      for (Index i = 0; i < rows; i += 2) {
        with_constant<2>(rows - i, [&](auto own) FASTBDL_LAMBDA {
          along_columns<own, others>(x[i], x.stride, y[j], y.stride, x.columns, out[i] + j,
                                     out.stride);
        });
      }
    });
  }
}

// Hands body each panel of y's rows, with the number of x's rows that it meets.
template <class Body>
void for_panels(Input x, Input y, bool upper, Body&& body) {
  for (Index j = 0; j < y.rows; j += kTileColumns) {
    const Range panel{j, std::min<Index>(kTileColumns, y.rows - j)};
    body(panel, upper ? j + panel.size : x.rows);
  }
}

// Hands add(i, j, share) the block's direct differences for one panel of y.
template <class Add>
void direct_panel(Input x, Index rows, Input y, Range panel, float* packed, Add add) {
  transpose_block(y[panel.begin], y.stride, panel.size, y.columns, packed, kTileColumns);
  gemm(rows, panel.size, x.columns, {x.data, x.stride, 1}, packed, kTileColumns, add,
       SquaredDifference{});
}

void add_direct(Input x, Input y, bool upper, bool first, Output out) {
  alignas(64) float packed[kDepth * kTileColumns];
  for_panels(x, y, upper, [&](Range panel, Index rows) {
    direct_panel(x, rows, y, panel, packed,
                 [first, to = out.columns_in(panel)](Index i, Index j, Floats share)
                     FASTBDL_LAMBDA {
                       store(to[i] + j, finite_or_nan(first ? share : share + load(to[i] + j)));
                     });
  });
}

// to = from - centre, and the squared norms of its rows.
void recentre(Input from, const float* centre, Output to, float* norms) {
  for (Index i = 0; i < from.rows; ++i) {
    Floats even{}, odd{};
    const auto step = [&, row = from[i], copy = to[i]](Index k, Index count, Floats& sum)
                          FASTBDL_LAMBDA {
                            const Floats v = load(row + k, count) - load(centre + k);
                            store(copy + k, v);
                            sum += v * v;
                          };
    Index k = 0;
    for (; k + 2 * kLanes <= from.columns; k += 2 * kLanes) {
      step(k, kLanes, even);
      step(k + kLanes, kLanes, odd);
    }
    for (; k < from.columns; k += kLanes) step(k, from.columns - k, even);
    norms[i] = sum_lanes(even + odd);
  }
}

// Returns false if so many pairs cancelled that later blocks should go straight to differences.
bool add_centred(Input x, Input y, bool upper, bool first, Output out) {
  alignas(64) float centre[kDepth], x_norms[kBlock + kTileColumns] = {}, y_norms[kTileColumns] = {};
  alignas(64) float packed[kDepth * kTileColumns];
  // The median of three rows: as near as any particle, and never an outlier.
  for (Index k = 0; k < x.columns; k += kLanes) {
    const Index count = x.columns - k;
    const Floats a = load(y[0] + k, count), b = load(y[y.rows / 2] + k, count);
    store(centre + k, max(min(a, b), min(max(a, b), load(y[y.rows - 1] + k, count))));
  }
  const Buffer left(x.rows, x.columns), right(kTileColumns, x.columns);
  recentre(x, centre, left, x_norms);

  Index panels_redone = 0;
  for_panels(x, y, upper, [&](Range panel, Index rows) {
    if (!upper) recentre(y.rows_in(panel), centre, right, y_norms);
    const float* norms = upper ? x_norms + panel.begin : y_norms;
    transpose_block(upper ? left[panel.begin] : right.data, left.stride, panel.size, x.columns,
                    packed, kTileColumns);
    const Output to = out.columns_in(panel);
    std::uint16_t cancelled[kBlock][kTileVectors] = {};
    Index redo = 0;
    gemm(rows, panel.size, x.columns, {left.data, left.stride, 1}, packed, kTileColumns,
         [&, to, first, norms](Index i, Index j, Floats dot) FASTBDL_LAMBDA {
           const Floats sum = x_norms[i] + load(norms + j);
           Floats share = sum - 2 * dot;
           const Ints sound = share - kCancellation * sum >= 0;
           if (__builtin_expect(lane_bits(sound) != (1u << kLanes) - 1, 0)) {
             const Ints column = lane_index() + int(j);
             Ints wanted = column < int(panel.size);
             if (upper) wanted &= (column > int(i - panel.begin)) | (share * 0 != 0);
             cancelled[i][j / kLanes] = lane_bits(wanted & ~sound);
             redo += __builtin_popcount(cancelled[i][j / kLanes]);
             share = sound ? share : 0;
           }
           store(to[i] + j, finite_or_nan(first ? share : share + load(to[i] + j)));
         });
    if (redo > rows * panel.size / 8) {
      ++panels_redone;
      direct_panel(x, rows, y, panel, packed, [&](Index i, Index j, Floats share) FASTBDL_LAMBDA {
        const Ints redone = (int(cancelled[i][j / kLanes]) >> lane_index() & 1) != 0;
        store(to[i] + j, finite_or_nan(load(to[i] + j) + (redone ? share : 0)));
      });
    } else if (redo > 0) {
      for (Index i = 0; i < rows; ++i) {
        for (int v = 0; v < kTileVectors; ++v) {
          for (unsigned bits = cancelled[i][v]; bits; bits &= bits - 1) {
            const Index j = v * kLanes + __builtin_ctz(bits);
            to[i][j] =
                finite_or_nan(splat(to[i][j] + distance(x[i], y[panel.begin + j], x.columns)))[0];
          }
        }
      }
    }
  });
  return 4 * panels_redone < ceil_div(y.rows, kTileColumns);
}

}  // namespace

float distance(const float* a, const float* b, Index columns) {
  float sum = 0;
  along_columns<1, 1>(a, 0, b, 0, columns, &sum, 0);
  return sum;
}

void distance_tile(Input x, Input y, bool upper, Output out) {
  const Index padded = round_up(y.rows, kLanes);
  const auto for_vectors = [&](auto body) {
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
    for_vectors(
        [&](Index i, Index j) { return finite_or_nan(load(out[i] + j) + load(rest[i] + j)); });
  } else if (x.columns > 8 * kLanes && (y.rows <= kFewRows || x.rows <= 4)) {
    for_vectors([](Index, Index) { return Floats{}; });
    const Partition blocks(x.columns, 128 * kLanes);
    for (Index b = 0; b < blocks.count; ++b) {
      add_narrow(x.columns_in(blocks[b]), y.columns_in(blocks[b]), upper, out);
    }
    for_vectors([&](Index i, Index j) { return finite_or_nan(load(out[i] + j)); });
  } else {
    const Partition blocks(x.columns, kDepth);
    bool centred = x.columns > kDirectColumns && std::min(x.rows, y.rows) > 48;
    for (Index b = 0; b < blocks.count; ++b) {
      const Input left = x.columns_in(blocks[b]), right = y.columns_in(blocks[b]);
      if (centred) {
        centred = add_centred(left, right, upper, b == 0, out);
      } else {
        add_direct(left, right, upper, b == 0, out);
      }
    }
  }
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
