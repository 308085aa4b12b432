// A Gaussian layer's two moments, W h + b and V h^2 + c, for an h that a ReLU has left mostly zero.
//
// Each nonzero input adds one row of a strip of (W, V)^T to sums in registers. That takes a load
// for every multiply-add, which L1 can just supply, and skips the zeros' share of the arithmetic.
// The sums run in the order of the dense product, and give its bits.
#pragma once

#include <atomic>
#include <bit>

#include "mlp_layer.h"

namespace fastbdl {

class SparseLayer {
 public:
  // Narrower layers would not repay the compaction of their inputs and the padding of their
  // outputs.
  static bool suits(const Layer& layer) {
    return layer.inputs >= 2 * kDepth && 5 * layer.outputs >= 4 * round_up(layer.outputs, kUnits);
  }

  SparseLayer(const Layer& layer, const float* mean, const float* variance, int threads)
      : layer_(layer),
        flats_{mean, variance},
        strips_(ceil_div(layer.outputs, kUnits)),
        packed_(strips_ * layer.inputs * kWidth) {
    std::atomic<bool> is_finite{true};
    parallel_for(strips_, threads, [&](Index s) {
      float* const strip = &packed_[s * layer.inputs * kWidth];
      std::fill_n(strip, layer.inputs * kWidth, 0.0f);
      for (int half = 0; half < 2; ++half) {
        transpose_block(flats_[half] + layer.weight + s * kUnits * layer.inputs, layer.inputs,
                        std::min(kUnits, layer.outputs - s * kUnits), layer.inputs,
                        strip + half * kUnits, kWidth);
      }
      Floats poison{};
      for (Index i = 0; i < layer.inputs * kWidth; i += kLanes) poison += 0.0f * load(strip + i);
      if (sum_lanes(poison) != 0) is_finite = false;
    });
    is_finite_ = is_finite;
  }

  // h, center and spread are in panels of kTileColumns rows. Does nothing and returns false if h
  // has too few zeros, or if skipping them would hide a NaN weight.
  bool moments(const float* h, Index rows, float* center, float* spread) const {
    const Index inputs = layer_.inputs, blocks = ceil_div(inputs, kDepth);
    const Scratch<Term> terms(rows * inputs + 1);
    const Scratch<std::uint8_t> lengths(rows * blocks);
    if (!is_finite_ || 5 * compact(h, rows, terms.data(), lengths.data()) > 3 * rows * inputs)
      return false;
    const Scratch<float> sums(rows * kWidth);
    for (Index s = 0; s < strips_; ++s) {
      std::fill_n(sums.data(), rows * kWidth, 0.0f);
      const Term* term = terms.data();
      for (Index b = 0; b < blocks; ++b) {
        const float* weights = &packed_[(s * inputs + b * kDepth) * kWidth];
        const float* const end = packed_.data() + strips_ * inputs * kWidth;
        const float* next = std::min(weights + kDepth * kWidth, end);
        for (Index row = 0; row < rows; ++row) {
          // The first rows on a block would otherwise wait for memory at random.
          for (int line = 0; line < 4 && next < end && row < kDepth * kWidth / 64;
               ++line, next += 16) {
            __builtin_prefetch(next, 0, 2);
          }
          term = accumulate(term, lengths[b * rows + row], weights, &sums[row * kWidth]);
        }
      }
      write_strip(s, sums.data(), rows, center, 0);
      write_strip(s, sums.data(), rows, spread, 1);
    }
    return true;
  }

 private:
  // 8 or 12 sums in registers, and 24 KB of weights in L1.
  static constexpr int kVectors = kLanes == 16 ? 4 : 6;
  static constexpr Index kUnits = kVectors * kLanes, kWidth = 2 * kUnits, kDepth = 6144 / kWidth;

  struct Term {
    float value;
    std::uint32_t offset;
  };

  // Lists the nonzero inputs by block of kDepth, then by row, and returns how many there are.
  Index compact(const float* h, Index rows, Term* terms, std::uint8_t* lengths) const {
    Term* term = terms;
    for (Index first = 0; first < layer_.inputs; first += kDepth) {
      const Index depth = std::min(kDepth, layer_.inputs - first);
      for (Index row = 0; row < rows; ++row) {
        const float* from =
            h + (row / kTileColumns * layer_.inputs + first) * kTileColumns + row % kTileColumns;
        const Term* const begin = term;
        for (Index k = 0; k < depth; ++k) {
          *term = {from[k * kTileColumns], std::uint32_t(k * kWidth)};
          term += std::bit_cast<std::uint32_t>(term->value) << 1 != 0;
        }
        *lengths++ = term - begin;
      }
    }
    return term - terms;
  }

  static FASTBDL_INLINE const Term* accumulate(const Term* term, int length, const float* weights,
                                               float* to) {
    Floats sums[2 * kVectors];
    unroll<2 * kVectors>([&](auto v) FASTBDL_LAMBDA { sums[v] = load(to + v * kLanes); });
    for (const Term* const end = term + length; term < end; ++term) {
      const Floats value = splat(term->value), square = value * value;
      const float* const row = weights + term->offset;
      unroll<2 * kVectors>([&](auto v) FASTBDL_LAMBDA {
        sums[v] += (v < kVectors ? value : square) * load(row + v * kLanes);
      });
    }
    unroll<2 * kVectors>([&](auto v) FASTBDL_LAMBDA { store(to + v * kLanes, sums[v]); });
    return term;
  }

  void write_strip(Index s, const float* sums, Index rows, float* to, int half) const {
    const Index first = s * kUnits, units = std::min(kUnits, layer_.outputs - first);
    for (Index row = 0; row < rows; row += kTileColumns) {
      float* const panel = to + row * layer_.outputs + first * kTileColumns;
      transpose_block(sums + row * kWidth + half * kUnits, kWidth, kTileColumns, units, panel,
                      kTileColumns);
      for (Index j = 0; layer_.bias >= 0 && j < units; ++j) {
        const float bias = flats_[half][layer_.bias + first + j];
        for (Index i = 0; i < kTileColumns; ++i) panel[j * kTileColumns + i] += bias;
      }
    }
  }

  const Layer layer_;
  const float* const flats_[2];
  const Index strips_;
  const Scratch<float> packed_;
  bool is_finite_;
};

}  // namespace fastbdl
