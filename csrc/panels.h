// Activations of a block of data rows, laid out so that rows run along the lanes. A layer then reads
// its weights one at a time in their own layout, and narrow layers waste no lanes.
#pragma once

#include "chain.h"
#include "gemm.h"

namespace fastbdl {

// A block holds ceil(rows / kPanel) panels, one after another, each (units, kPanel). Rows past the
// last one hold values that no result uses.
inline constexpr Index kPanel = kTileColumns;

// Where the vector that starts at `row` of `unit` lies in a block of `units` units.
FASTBDL_INLINE Index panel_offset(Index units, Index unit, Index row) {
  return (std::size_t(row) / kPanel * units + unit) * kPanel + std::size_t(row) % kPanel;
}

inline void pack_panels(const float* x, Index rows, Index units, float* block) {
  if (rows % kPanel) std::fill_n(block + rows / kPanel * kPanel * units, kPanel * units, 0.0f);
  for (Index row = 0; row < rows; row += kPanel) {
    transpose_block(x + row * units, units, std::min(kPanel, rows - row), units,
                    block + row * units, kPanel);
  }
}

inline Index widest(const std::vector<Layer>& layers) {
  Index width = 0;
  for (const Layer& layer : layers) width = std::max(width, layer.outputs);
  return width;
}

// to[j] = max(least, bias[j] + sum_k weight(j, k) from[k]) for `count` units of one panel; bias may
// be null. ReLU is the one activation cheap enough for a second pass over `to` to show.
template <bool Rectify>
void multiply_panel(Strided weight, const float* bias, Index count, Index depth, const float* from,
                    float* to) {
  gemm(count, kPanel, depth, weight, from, kPanel, [=](Index j, Index row, Floats z) FASTBDL_LAMBDA {
    if (bias) z += bias[j];
    store(to + j * kPanel + row, Rectify ? max(Floats{}, z) : z);
  });
}

}  // namespace fastbdl
