#include "forces.h"

namespace fastbdl {
namespace {

// A pair goes through the product if it is at least an eighth as far apart as from the centre.
constexpr float kClose = 1.0f / 64;
constexpr Index kPackedValues = 32 * 1024;  // the product's right side, a quarter of a small L2
constexpr Index kWidest = 512;              // its most columns, for the sake of L1

// Lays value(j, k, count), a (depth, columns) matrix, out in panels as wide as a register tile.
template <class Value>
void pack(Index depth, Index columns, float* packed, Value value) {
  for (Index j = 0; j < depth; ++j) {
    float* to = packed + j * kTileColumns;
    Index k = 0;
    for (; k + kTileColumns <= columns; k += kTileColumns, to += depth * kTileColumns) {
      unroll<kTileVectors>(
          [&](auto v) FASTBDL_LAMBDA { store(to + v * kLanes, value(j, k + v * kLanes, kLanes)); });
    }
    for (; k < columns; k += kLanes, to += kLanes) store(to, value(j, k, columns - k));
  }
}

// What a product is added to: [out] + gain mass[i] (x[i] - centre) + attraction self[i] score[i].
// Any of the three terms may be absent.
struct Start {
  bool add;
  Side own;
  const float *centre, *mass, *self;
  float gain, attraction;
};

// out = start + weights @ packed, a strip of rows at a time: the order that memory serves fastest.
// With `lower`, a strip takes the weights only up to its last row's diagonal.
template <class Weights>
void multiply(Weights weights, bool lower, Index depth, const float* packed, const Start start,
              Output out, Lookahead ahead) {
  const Index whole = out.columns / kTileColumns * kTileColumns;
  ahead.pace(ceil_div(out.rows, kTileRows) * ceil_div(out.columns, kTileColumns), depth);
  for_row_tiles(out.rows, [&](Index row, auto height) FASTBDL_LAMBDA {
    const auto run = [&](Index column, auto vectors, bool full) FASTBDL_LAMBDA {
      Floats sums[height()][vectors()] = {};
      ahead.interleave(lower ? row + height : depth, [&](Index begin, Index end) FASTBDL_LAMBDA {
        accumulate_tile(sums, end - begin, weights.from(row, begin),
                        packed + column * depth + begin * kTileColumns, kTileColumns);
      });
      const auto each = [&](auto body) FASTBDL_LAMBDA {
        unroll<height * vectors>([&](auto s) FASTBDL_LAMBDA {
          const Index k = column + s % vectors * kLanes;
          const bool last = !full && s % vectors == vectors - 1;
          body(sums[s / vectors][s % vectors], row + s / vectors, k,
               last ? out.columns - k : kLanes);
        });
      };
      if (start.mass) {
        each([&](Floats& sum, Index i, Index k, Index count) FASTBDL_LAMBDA {
          const Floats offset = load(start.own.x[i] + k, count) - load(start.centre + k, count);
          sum = multiply_add(splat(start.mass[i]), start.gain * offset, sum);
        });
      }
      if (start.self) {
        each([&](Floats& sum, Index i, Index k, Index count) FASTBDL_LAMBDA {
          sum += start.attraction * start.self[i] * load(start.own.score[i] + k, count);
        });
      }
      if (start.add) {
        each([&](Floats& sum, Index i, Index k, Index count)
                 FASTBDL_LAMBDA { sum += load(out[i] + k, count); });
      }
      each([&](Floats sum, Index i, Index k, Index count)
               FASTBDL_LAMBDA { store(out[i] + k, sum, count); });
    };
    for (Index column = 0; column < whole; column += kTileColumns) {
      run(column, std::integral_constant<int, kTileVectors>{}, true);
    }
    for_tile_columns(whole, out.columns, [&](Index column, auto vectors) FASTBDL_LAMBDA {
      run(column, vectors, false);
    });
  });
}

// out[i] (+)= gain sum_j weights(i, j) (x[i] - packed[j]).
// Registers: Rows x 2 sums, as many of x, 2 of the other particle, a weight and a difference.
template <class Weights>
void add_differences(Weights weights, Index depth, const float* packed, Input x, float gain,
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
            float* to = out[row + r] + at;
            const Floats before = fresh ? Floats{} : load(to, out.columns - at);
            store(to, before + gain * sums[r][v], out.columns - at);
          });
        });
      }
    });
  }
}

// As add_differences, for too few columns to fill a vector: vectors run across the other particles.
void add_across_pairs(Input weights, Input x, Input others, float gain, Output out, bool fresh) {
  alignas(64) float y[Forces::kFewColumns][kStride];
  transpose_rows(others, {y[0], x.columns, others.rows, kStride});
  for (Index i = 0; i < x.rows; ++i) {
    for (Index k = 0; k < x.columns; ++k) {
      Floats sums[4] = {};
      for_groups(others.rows, [&](Index j, Index, auto vectors) FASTBDL_LAMBDA {
        unroll<vectors>([&](auto v) FASTBDL_LAMBDA {
          sums[v] += load(weights[i] + j + v * kLanes) * (x[i][k] - load(y[k] + j + v * kLanes));
        });
      });
      out[i][k] = (fresh ? 0 : out[i][k]) + gain * sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
    }
  }
}

}  // namespace

Forces::Forces(Terms terms, Index rows, Index columns, bool across, bool diagonal, float scale,
               float gain)
    : terms_(terms),
      diagonal_(diagonal),
      scale_(scale),
      gain_(gain),
      a_(terms == Terms::kSeparate ? rows : 0, columns, kStride),
      b_(rows, columns, kStride),
      method_(across ? Method::kAcrossPairs : Method::kProduct) {}

// The particle nearest to one of the rows is unlikely to be an outlier.
void Forces::choose_centre(Input spacing, bool is_kernel) {
  const float* probe = spacing[spacing.rows / 2];
  const float* end = probe + spacing.columns;
  centre_ = (is_kernel ? std::max_element(probe, end) : std::min_element(probe, end)) - probe;
  std::fill_n(column_mass_, round_up(spacing.columns, kLanes), 0.0f);
  std::fill_n(self_, spacing.rows, 0.0f);
}

// The squared distance, or the kernel value, at which a pair counts as close.
float Forces::close_limit(float to_centre, bool is_kernel) {
  return is_kernel ? std::pow(to_centre, kClose) : to_centre * kClose;
}

// Moves the weights in some lanes of the vector at (i, j) out of the product.
void Forces::set_aside(Index i, Index j, unsigned lanes) {
  for (lanes &= lane_bits(load(b_[i] + j) != 0); lanes; lanes &= lanes - 1) {
    const Index column = j + __builtin_ctz(lanes);
    if (diagonal_ && column == i) {
      self_[i] = b_[i][i];  // A particle attracts itself, but does not push itself.
    } else {
      close_.push_back({std::int32_t(i), std::int32_t(column), b_[i][column]});
    }
    b_[i][column] *= 0;  // A NaN stays.
  }
}

// Gives up on the product, and puts the weights back, once a sixteenth of the pairs are close.
void Forces::finish_row(Index i, float mass) {
  row_mass_[i] = mass;
  if (Index(close_.size()) <= (i + 16) * b_.columns / 16) return;
  for (const Pair& pair : close_) b_[pair.i][pair.j] = pair.weight;
  for (Index row = 0; diagonal_ && row <= i; ++row) b_[row][row] += self_[row];
  method_ = Method::kDifferences;
}

void Forces::lump_diagonal() {
  if (!diagonal_ || terms_ != Terms::kSeparate) return;
  for (Index i = 0; i < a_.rows; ++i) {
    a_[i][i] /= 2;
    std::fill_n(a_[i] + i + 1, kTileRows, 0.0f);
  }
  lumped_ = true;
}

template <bool Transposed>
void Forces::apply_side(Side own, Side other, const float* centre, float attraction, Output out,
                        bool fresh) const {
  using Weights = std::conditional_t<Transposed, Fixed<1, kStride>, Fixed<kStride, 1>>;
  const Index depth = other.x.rows;
  const float gain = scale_ * gain_, *mass = Transposed ? column_mass_ : row_mass_;
  const bool product = method_ == Method::kProduct, merged = product && terms_ == Terms::kShared;

  const Index most = std::min<Index>(kPackedValues / depth, kWidest) / kTileColumns * kTileColumns;
  const Index step = round_up(ceil_div(out.columns, ceil_div(out.columns, most)), kTileColumns);
  const Scratch<float> scratch(depth * step);
  float* packed = scratch.data();
  for (Index begin = 0; begin < out.columns; begin += step) {
    const Index width = std::min(step, out.columns - begin);
    const Side near = own.columns_in({begin, width}), far = other.columns_in({begin, width});
    const Output to = out.columns_in({begin, width});
    const float* c = centre + begin;
    Lookahead ahead;
    if (begin + width < out.columns && Lookahead::pays(other.x)) {
      const Range next{begin + width, std::min(step, out.columns - begin - width)};
      const Side coming = other.columns_in(next);
      ahead = {{coming.x, coming.score, out.columns_in(next),
                diagonal_ ? Input{} : own.x.columns_in(next)}};
    }
    bool add = !fresh;

    if (!merged && terms_ != Terms::kRepulsion && attraction != 0) {
      pack(depth, width, packed, [=](Index j, Index k, Index count) FASTBDL_LAMBDA {
        return attraction * load(far.score[j] + k, count);
      });
      multiply(Weights{terms_ == Terms::kShared ? b_.data : a_.data}, lumped_, depth, packed,
               {add, near, c, nullptr, nullptr, 0, 0}, to, product ? Lookahead{} : ahead);
      add = true;
    }
    if (!product) {
      pack(depth, width, packed,
           [=](Index j, Index k, Index count) FASTBDL_LAMBDA { return load(far.x[j] + k, count); });
      add_differences(Weights{b_.data}, depth, packed, near.x, gain, to, !add);
      continue;
    }
    // Where a is b, one product serves both sums.
    const auto with_pull = [=](Index j, Index k, Index count, Floats push) FASTBDL_LAMBDA {
      return merged ? multiply_add(splat(attraction), load(far.score[j] + k, count), push) : push;
    };
    pack(depth, width, packed, [=](Index j, Index k, Index count) FASTBDL_LAMBDA {
      return with_pull(j, k, count, gain * (load(c + k, count) - load(far.x[j] + k, count)));
    });
    multiply(Weights{b_.data}, false, depth, packed,
             {add, near, c, mass, merged && diagonal_ ? self_ : nullptr, gain, attraction}, to,
             ahead);
    for (const Pair pair : close_) {
      const Index i = Transposed ? pair.j : pair.i, j = Transposed ? pair.i : pair.j;
      for_vectors(width, [&](Index k, Index count) FASTBDL_LAMBDA {
        const Floats push = gain * (load(near.x[i] + k, count) - load(far.x[j] + k, count));
        store(to[i] + k, load(to[i] + k, count) + pair.weight * with_pull(j, k, count, push),
              count);
      });
    }
  }
}

void Forces::apply(Side rows, Side columns, Output row_out, Output column_out, bool fresh,
                   bool lumped) const {
  if (method_ == Method::kAcrossPairs) {
    return add_across_pairs(b_, rows.x, columns.x, scale_ * gain_, row_out, fresh);
  }
  const bool both = column_out.data != nullptr;
  const float* centre = columns.x[centre_];
  lumped &= both;
  apply_side<false>(rows, columns, centre, lumped || lumped_ ? 2 * scale_ : scale_, row_out, fresh);
  if (both) apply_side<true>(columns, rows, centre, lumped ? 0 : scale_, column_out, fresh);
}

}  // namespace fastbdl
