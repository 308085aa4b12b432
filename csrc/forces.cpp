#include "forces.h"

namespace fastbdl {
namespace {

// A pair goes through the product if it is at least an eighth as far apart as it is from the
// centre.
constexpr float kClose = 1.0f / 64;
constexpr Index kPackedValues = 32 * 1024;  // the product's right side, a quarter of a small L2

FASTBDL_INLINE void write(float* to, Floats value, Index count, bool fresh) {
  store(to, fresh ? value : value + load(to, count), count);
}

// Calls body(k, count) for each vector of a row, with a constant count for the whole ones.
template <class Body>
FASTBDL_INLINE void for_vectors(Index columns, Body&& body) {
  Index k = 0;
  for (; k + kLanes <= columns; k += kLanes) body(k, kLanes);
  if (k < columns) body(k, columns - k);
}

// Lays value(j, k, count), a (depth, columns) matrix, out in panels as wide as a register tile.
template <class Value>
void pack(Index depth, Index columns, float* packed, Value value) {
  for (Index j = 0; j < depth; ++j) {
    for_vectors(columns, [&](std::size_t k, Index count) FASTBDL_LAMBDA {
      const Index panel = k / kTileColumns, offset = k % kTileColumns;
      store(packed + (panel * depth + j) * kTileColumns + offset, value(j, k, count));
    });
  }
}

// out (+)= weights @ packed + mass (x - centre) + self * score; `mass` and `self` may be null.
// Runs along the rows of `out`, which is the order that memory serves fastest.
void add_product(Strided weights, Index depth, const float* packed, Side own, const float* centre,
                 const float* mass, const float* self, Output out, bool fresh) {
  for_row_tiles(out.rows, [&](Index row, auto height) FASTBDL_LAMBDA {
    const auto run = [&](Index column, auto vectors, auto whole) FASTBDL_LAMBDA {
      gemm_tile<height, vectors>(row, column, depth, weights.from(row, 0), packed + column * depth,
                                 kTileColumns, [&](Index i, Index k, Floats sum) FASTBDL_LAMBDA {
                                   const Index count = whole ? kLanes : out.columns - k;
                                   if (mass)
                                     sum += mass[i] *
                                            (load(own.x[i] + k, count) - load(centre + k, count));
                                   if (self) sum += self[i] * load(own.score[i] + k, count);
                                   write(out[i] + k, sum, count, fresh);
                                 });
    };
    Index k = 0;
    for (; k + kTileColumns <= out.columns; k += kTileColumns) {
      run(k, std::integral_constant<int, kTileVectors>{}, std::true_type{});
    }
    if (k < out.columns) {
      with_constant<kTileVectors>(ceil_div(out.columns - k, kLanes),
                                  [&](auto vectors)
                                      FASTBDL_LAMBDA { run(k, vectors, std::false_type{}); });
    }
  });
}

// out[i] (+)= gain sum_j weights(i, j) (x[i] - packed[j]).
// Registers: Rows x 2 sums, as many of x, 2 of the other particle, a weight and a difference.
void add_differences(Strided weights, Index depth, const float* packed, Input x, float gain,
                     Output out, bool fresh) {
  constexpr int kRows = (kRegisters - 4) / 4;
  for (Index row = 0; row < out.rows; row += kRows) {
    with_constant<kRows>(out.rows - row, [&](auto rows) FASTBDL_LAMBDA {
      for (Index k = 0; k < out.columns; k += 2 * kLanes) {
        with_constant<2>(ceil_div(out.columns - k, kLanes), [&](auto vectors) FASTBDL_LAMBDA {
          const auto each = [&](auto body) FASTBDL_LAMBDA {
            unroll<rows>([&](auto r) FASTBDL_LAMBDA {
              unroll<vectors>([&](auto v) FASTBDL_LAMBDA { body(r, v, k + v * kLanes); });
            });
          };
          Floats own[kRows][2], sums[kRows][2];
          each([&](auto r, auto v, Index at) FASTBDL_LAMBDA {
            own[r][v] = load(x[row + r] + at, out.columns - at);
            sums[r][v] = Floats{};
          });
          const float* other = packed + k / kTileColumns * depth * kTileColumns + k % kTileColumns;
          for (Index j = 0; j < depth; ++j, other += kTileColumns) {
            each([&](auto r, auto v, Index) FASTBDL_LAMBDA {
              sums[r][v] += weights(row + r, j) * (own[r][v] - load(other + v * kLanes));
            });
          }
          each([&](auto r, auto v, Index at) FASTBDL_LAMBDA {
            write(out[row + r] + at, gain * sums[r][v], out.columns - at, fresh);
          });
        });
      }
    });
  }
}

// Direct differences with the vectors running across the tile's columns, one coordinate at a time.
template <bool Scores, bool Both>
void across_pairs(Input a, Input b, float gain, Side rows, Side columns, Output row_out,
                  Output column_out, bool fresh) {
  constexpr int kRows = kRegisters / 8 + 1;
  const Index d = rows.x.columns, width = round_up(b.columns, kLanes);
  alignas(64) float y[Forces::kFewColumns][kBlock], y_score[Forces::kFewColumns][kBlock];
  alignas(64) float column_sums[Forces::kFewColumns][kBlock];
  transpose_block(columns.x.data, columns.x.stride, b.columns, d, y[0], kBlock);
  if (Scores)
    transpose_block(columns.score.data, columns.score.stride, b.columns, d, y_score[0], kBlock);
  for (Index k = 0; Both && k < d; ++k) std::fill_n(column_sums[k], width, 0.0f);

  for (Index i = 0; i < b.rows; i += kRows) {
    with_constant<kRows>(b.rows - i, [&](auto height) FASTBDL_LAMBDA {
      for (Index k = 0; k < d; ++k) {
        Floats own[kRows], own_score[kRows], sums[kRows];
        unroll<height>([&](auto r) FASTBDL_LAMBDA {
          own[r] = splat(rows.x[i + r][k]);
          own_score[r] = splat(Scores ? rows.score[i + r][k] : 0);
          sums[r] = Floats{};
        });
        for (Index j = 0; j < width; j += kLanes) {
          Floats column = Both ? load(column_sums[k] + j) : Floats{};
          unroll<height>([&](auto r) FASTBDL_LAMBDA {
            const Floats push = load(b[i + r] + j) * (own[r] - load(y[k] + j));
            if constexpr (Scores) {
              const Floats weight = load(a[i + r] + j);
              sums[r] += weight * load(y_score[k] + j) + gain * push;
              column += weight * own_score[r] - gain * push;
            } else {
              sums[r] += gain * push;
              column -= gain * push;
            }
          });
          if (Both) store(column_sums[k] + j, column);
        }
        unroll<height>([&](auto r) FASTBDL_LAMBDA {
          row_out[i + r][k] = (fresh ? 0 : row_out[i + r][k]) + sum_lanes(sums[r]);
        });
      }
    });
  }
  for (Index j = 0; Both && j < b.columns; ++j) {
    for (Index k = 0; k < d; ++k)
      column_out[j][k] = (fresh ? 0 : column_out[j][k]) + column_sums[k][j];
  }
}

}  // namespace

Forces::Forces(Output a, Output b, float gain, Input spacing, bool is_kernel, bool diagonal,
               Index columns)
    : a_(a), b_(b), gain_(gain), diagonal_(diagonal), method_(Method::kAcrossPairs) {
  if (columns <= kFewColumns) return;
  for (Index i = 0; diagonal && i < b.rows; ++i) {
    // A particle does not push itself. Multiplying by 0 keeps a NaN.
    self_[i] = a.data ? a[i][i] : 0;
    if (a.data) a[i][i] *= 0;
    b[i][i] *= 0;
  }
  method_ = set_aside_close_pairs(spacing, is_kernel) ? Method::kProduct : Method::kDifferences;
}

// Moves close pairs from the weights to a list and sums the rest. If they are many, changes
// nothing.
bool Forces::set_aside_close_pairs(Input spacing, bool is_kernel) {
  // The particle nearest to one of the rows is unlikely to be an outlier.
  const float sign = is_kernel ? -1 : 1;
  const float* probe = spacing[spacing.rows / 2];
  for (Index j = 1; j < spacing.columns; ++j) {
    if (sign * probe[j] < sign * probe[centre_]) centre_ = j;
  }
  std::fill_n(column_mass_, round_up(b_.columns, kLanes), 0.0f);
  for (Index i = 0; i < b_.rows; ++i) {
    const float* row = spacing[i];
    float* weights = b_[i];
    const float limit = is_kernel ? -std::pow(row[centre_], kClose) : row[centre_] * kClose;
    Floats mass{};
    for_vectors(b_.columns, [&](Index j, Index count) FASTBDL_LAMBDA {
      Floats weight = load(weights + j);
      const Ints close = (sign * load(row + j, count) <= limit) & (weight != 0);
      if (unsigned bits = lane_bits(close); __builtin_expect(bits != 0, 0)) {
        for (; bits; bits &= bits - 1) {
          const Index at = j + __builtin_ctz(bits);
          close_.push_back({std::int32_t(i), std::int32_t(at), weights[at]});
        }
        weight = close ? 0 : weight;
        store(weights + j, weight);
      }
      mass += weight;
      store(column_mass_ + j, load(column_mass_ + j) + weight);
    });
    row_mass_[i] = gain_ * sum_lanes(mass);
    if (Index(close_.size()) > b_.rows * b_.columns / 16) {
      for (const Pair& pair : close_) b_[pair.i][pair.j] = pair.weight;
      close_.clear();
      return false;
    }
  }
  for (Index j = 0; j < b_.columns; ++j) column_mass_[j] *= gain_;
  return true;
}

void Forces::apply_side(Side own, Side other, const float* centre, bool transposed,
                        float attraction, Output out, bool fresh) const {
  const auto weights = [&](Output w) {
    return transposed ? Strided{w.data, 1, w.stride} : Strided{w.data, w.stride, 1};
  };
  const Index depth = other.x.rows;
  const float gain = gain_;
  const float* mass = transposed ? column_mass_ : row_mass_;
  const float* self = diagonal_ && a_.data ? self_ : nullptr;
  const bool one_product = a_.data == b_.data && method_ == Method::kProduct;

  const Index most = std::min<Index>(kPackedValues / depth, 1024) / kTileColumns * kTileColumns;
  const Index step = round_up(ceil_div(out.columns, ceil_div(out.columns, most)), kTileColumns);
  const Scratch<float> scratch(depth * step);
  float* packed = scratch.data();
  for (Index begin = 0; begin < out.columns; begin += step) {
    const Range range{begin, std::min(step, out.columns - begin)};
    const Side near = own.columns_in(range), far = other.columns_in(range);
    const Output to = out.columns_in(range);
    const float* c = centre + begin;
    bool unwritten = fresh;
    if (a_.data && !one_product && attraction != 0) {
      pack(depth, range.size, packed, [=](Index j, Index k, Index count) FASTBDL_LAMBDA {
        return attraction * load(far.score[j] + k, count);
      });
      add_product(weights(a_), depth, packed, near, c, nullptr, self, to, unwritten);
      unwritten = false;
    }
    if (method_ == Method::kDifferences) {
      pack(depth, range.size, packed,
           [=](Index j, Index k, Index count) FASTBDL_LAMBDA { return load(far.x[j] + k, count); });
      add_differences(weights(b_), depth, packed, near.x, gain, to, unwritten);
      continue;
    }
    pack(depth, range.size, packed, [=](Index j, Index k, Index count) FASTBDL_LAMBDA {
      const Floats pull = one_product ? attraction * load(far.score[j] + k, count) : Floats{};
      return pull - gain * (load(far.x[j] + k, count) - load(c + k, count));
    });
    add_product(weights(b_), depth, packed, near, c, mass, one_product ? self : nullptr, to,
                unwritten);
    for (const Pair pair : close_) {
      const Index i = transposed ? pair.j : pair.i, j = transposed ? pair.i : pair.j;
      for_vectors(range.size, [&](Index k, Index count) FASTBDL_LAMBDA {
        Floats force =
            gain * pair.weight * (load(near.x[i] + k, count) - load(far.x[j] + k, count));
        if (one_product) force += attraction * pair.weight * load(far.score[j] + k, count);
        write(to[i] + k, force, count, false);
      });
    }
  }
}

void Forces::apply(Side rows, Side columns, Output row_out, Output column_out, bool fresh,
                   bool lumped) const {
  const bool both = column_out.data != nullptr;
  if (method_ == Method::kAcrossPairs) {
    const auto run = !a_.data ? across_pairs<false, false>
                     : both   ? across_pairs<true, true>
                              : across_pairs<true, false>;
    return run(a_, b_, gain_, rows, columns, row_out, column_out, fresh);
  }
  const float* centre = columns.x[centre_];
  lumped &= both;
  apply_side(rows, columns, centre, false, lumped ? 2 : 1, row_out, fresh);
  if (both) apply_side(columns, rows, centre, true, lumped ? 0 : 1, column_out, fresh);
}

}  // namespace fastbdl
