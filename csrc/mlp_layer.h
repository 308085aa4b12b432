// One Linear layer's three products on a block of data rows:
//   z = W h + b,    dh = W^T dz,    dW = dz h^T.
// A block is (units, rows), with the rows along the lanes. The first two products then read W in
// place, one value at a time, and a narrow layer wastes no lanes.
#pragma once

#include <limits>

#include "chain.h"
#include "gemm.h"

namespace fastbdl {

// The right side of a product, in panels of kTileColumns columns. A matrix whose rows are whole has
// panel_stride = kTileColumns; a deep one is faster with each panel in one piece.
struct Panels {
  const float* data;
  Index stride, panel_stride = kTileColumns;

  const float* panel(Index column) const { return data + column / kTileColumns * panel_stride; }
};

// The rows of a block, and the distance between its units. Lanes past the last row hold finite
// activations and zero gradients.
struct Block {
  Index rows, stride;

  Index padded() const { return round_up(rows, kLanes); }
  // An odd number of cache lines, so that the units of one panel spread over the cache's sets.
  static Index stride_for(Index rows) { return round_up(rows, 16) | 16; }
};

// The rows of a product's left side that stay in cache while the panels pass by.
inline constexpr Index kLeftRows = 8 * kTileRows;
// Up to this many values, a whole left side does.
inline constexpr Index kLeftValues = 1 << 15;

inline Index left_rows(Index rows, Index depth) {
  return rows * depth <= kLeftValues
             ? rows
             : std::max(kLeftRows, kLeftValues / depth / kTileRows * kTileRows);
}

// z = W h + b, rectified if the activation is ReLU.
inline void forward_product(const Layer& layer, const float* flat, Panels h, Block block,
                            float* z) {
  static constexpr float kNoBias = 0;
  const Index bias_step = layer.bias >= 0, stride = block.stride;
  const float* bias = bias_step ? flat + layer.bias : &kNoBias;
  const Floats least =
      splat(layer.activation == Activation::kRelu ? 0 : -std::numeric_limits<float>::infinity());
  const Strided weight{flat + layer.weight, layer.inputs, 1};
  Index done = 0;
  if (layer.outputs == 1 && h.panel_stride == kTileColumns) {
    // A lone unit has too few sums in a panel to hide the latency of a multiply-add.
    const auto finish = [=](Index, Index row, Floats sum)
                            FASTBDL_LAMBDA { store(z + row, max(least, sum + *bias)); };
    for (; done + 8 * kLanes <= block.padded(); done += 8 * kLanes) {
      gemm_tile<1, 8>(0, done, layer.inputs, weight, h.data + done, h.stride, finish);
    }
    for (; done + 4 * kLanes <= block.padded(); done += 4 * kLanes) {
      gemm_tile<1, 4>(0, done, layer.inputs, weight, h.data + done, h.stride, finish);
    }
  }
  const Index step = left_rows(layer.outputs, layer.inputs);
  for (Index first = 0; first < layer.outputs; first += step) {
    for (Index row = done; row < block.rows; row += kTileColumns) {
      gemm(std::min(step, layer.outputs - first), std::min<Index>(kTileColumns, block.rows - row),
           layer.inputs, weight.from(first, 0), h.panel(row), h.stride,
           [=, bias = bias + first * bias_step, to = z + first * stride + row](
               Index unit, Index lane, Floats sum) FASTBDL_LAMBDA {
             store(to + unit * stride + lane, max(least, sum + bias[unit * bias_step]));
           });
    }
  }
}

// dh = gate(W^T dz, the value at the same place in `kept`).
template <class Gate>
void backward_product(const Layer& layer, const float* flat, const float* dz, Block block,
                      const float* kept, float* dh, Gate gate) {
  const Index stride = block.stride;
  const auto multiply = [&](Index first, Index count, Strided transposed) {
    gemm(count, block.rows, layer.outputs, transposed, dz, stride,
         [=, kept = kept + first * stride, to = dh + first * stride](Index unit, Index row,
                                                                     Floats sum) FASTBDL_LAMBDA {
           store(to + unit * stride + row, gate(sum, kept + unit * stride + row));
         });
  };
  const float* weight = flat + layer.weight;
  if (layer.outputs == 1) {  // With nothing to sum, setting up tiles would be most of the work.
    for (Index unit = 0; unit < layer.inputs; ++unit, kept += stride, dh += stride) {
      const Floats factor = splat(weight[unit]);
#pragma GCC unroll 4
      for (Index row = 0; row < block.rows; row += kLanes) {
        store(dh + row, gate(factor * load(dz + row), kept + row));
      }
    }
    return;
  }
  if (layer.inputs * layer.outputs <= kLeftValues) {
    return multiply(0, layer.inputs, {weight, 1, layer.inputs});
  }
  // Walking down the columns of a large W would take a new cache line, and often a page, each step.
  const Scratch<float> packed(layer.outputs * kLeftRows);
  for (Index first = 0; first < layer.inputs; first += kLeftRows) {
    const Index count = std::min(kLeftRows, layer.inputs - first);
    for (Index o = 0; o < layer.outputs; ++o) {
      for (Index i = 0; i < count; i += kLanes) {
        store(&packed[o * kLeftRows + i], load(weight + o * layer.inputs + first + i, count - i));
      }
    }
    multiply(first, count, {packed.data(), 1, kLeftRows});
  }
}

// Lane i of the result is the sum of the lanes of sums[i].
template <int Width = kLanes / 2>
FASTBDL_INLINE Floats sum_each(Floats (&sums)[kLanes]) {
  unroll<Width>([&](auto i) FASTBDL_LAMBDA {
    const Floats a = sums[i], b = sums[i + Width];
    sums[i] = interleave<Width, false>(a, b) + interleave<Width, true>(a, b);
  });
  if constexpr (Width > 1) return sum_each<Width / 2>(sums);
  return sums[0];
}

// to[i * step] (+)= the sum over the block's rows of many[i] * one, for `count` units; a null `one`
// stands for ones. Reads up to kLanes - 1 units past the last.
inline void dot_units(const float* many, Index count, const float* one, Block block, float* to,
                      Index step, bool add) {
  for (Index first = 0; first < count; first += kLanes, many += kLanes * block.stride) {
    Floats sums[kLanes] = {};
    for (Index row = 0; row < block.rows; row += kLanes) {
      const Floats factor = one ? load(one + row) : splat(1);
      unroll<kLanes>(
          [&](auto i) FASTBDL_LAMBDA { sums[i] += load(many + i * block.stride + row) * factor; });
    }
    const Floats dots = sum_each(sums);
    const Index left = std::min<Index>(kLanes, count - first);
    if (step == 1) {
      store(to + first, add ? load(to + first, left) + dots : dots, left);
    } else {
      for (Index i = 0; i < left; ++i) {
        float& slot = to[(first + i) * step];
        slot = add ? slot + dots[i] : dots[i];
      }
    }
  }
}

// For a layer with one output, all that follows from dz in one pass over h: dW; dh as in
// backward_product, which replaces h; and its sums, the gradient in the bias below (null: none).
template <class Gate>
void lone_unit_backward(const Layer& layer, const float* flat, const float* dz, float* h,
                        Block block, const float* kept, Gate gate, float* dw, bool add_dw,
                        float* db, bool add_db) {
  constexpr int kUnits = kLanes / 2;
  for (Index first = 0; first < layer.inputs; first += kUnits) {
    const Index count = std::min<Index>(kUnits, layer.inputs - first);
    Floats sums[kLanes] = {};
    unroll<kUnits / 2>([&](auto pair) FASTBDL_LAMBDA {
      if (2 * pair >= count) return;
      // An odd last unit is done twice.
      const Index units[] = {first + 2 * pair, first + std::min<Index>(2 * pair + 1, count - 1)};
      const Floats weights[] = {splat(flat[layer.weight + units[0]]),
                                splat(flat[layer.weight + units[1]])};
      for (Index row = 0; row < block.rows; row += kLanes) {
        const Floats by_output = load(dz + row);
        Floats by_inputs[2];
        unroll<2>([&](auto i) FASTBDL_LAMBDA {
          const Index at = units[i] * block.stride + row;
          by_inputs[i] = gate(weights[i] * by_output, kept + at);
          sums[2 * pair + i] += load(h + at) * by_output;
          sums[kUnits + 2 * pair + i] += by_inputs[i];
        });
        unroll<2>([&](auto i)
                      FASTBDL_LAMBDA { store(h + units[i] * block.stride + row, by_inputs[i]); });
      }
    });
    const Floats totals = sum_each(sums);
    store(dw + first, add_dw ? load(dw + first, count) + totals : totals, count);
    if (!db) continue;
    const Floats upper = interleave<kUnits, true>(totals, totals);
    store(db + first, add_db ? load(db + first, count) + upper : upper, count);
  }
}

// Whether dW is cheaper as dot products along the rows, which need no transposed h and fill every
// lane, but load twice as much and end in a sum across lanes. Costs are in multiply-adds.
inline bool prefers_dots(const Layer& layer, Index rows, bool has_transposed) {
  const Index few = std::min(layer.inputs, layer.outputs), vectors = ceil_div(rows, kLanes);
  const Index dots =
      few * round_up(layer.inputs + layer.outputs - few, kLanes) * (3 * vectors / 2 + 6);
  const Index columns = ceil_div(layer.inputs, kLanes);
  return dots < rows * columns * (std::max<Index>(layer.outputs, 4) + (has_transposed ? 0 : 8));
}

inline void weight_gradient_by_dots(const Layer& layer, const float* dz, const float* h,
                                    Block block, float* dw, bool add) {
  if (layer.outputs <= layer.inputs) {
    for (Index o = 0; o < layer.outputs; ++o) {
      dot_units(h, layer.inputs, dz + o * block.stride, block, dw + o * layer.inputs, 1, add);
    }
  } else {
    for (Index i = 0; i < layer.inputs; ++i) {
      dot_units(dz, layer.outputs, h + i * block.stride, block, dw + i, layer.inputs, add);
    }
  }
}

// dW (+)= dz h^T for the inputs from `first` on that one (rows, kTileColumns) panel of h^T holds.
inline void weight_gradient_panel(const Layer& layer, const float* dz, const float* panel,
                                  Block block, Index first, Index unit, Index units, float* dw,
                                  bool add) {
  const Index columns = std::min<Index>(kTileColumns, layer.inputs - first), stride = layer.inputs;
  float* to = dw + unit * stride + first;
  const auto multiply = [&](auto epilogue) {
    gemm(units, columns, block.rows, {dz + unit * block.stride, block.stride, 1}, panel,
         kTileColumns, epilogue);
  };
  if (columns % kLanes) {
    multiply([=](Index o, Index i, Floats sum) FASTBDL_LAMBDA {
      float* slot = to + o * stride + i;
      store(slot, add ? load(slot, columns - i) + sum : sum, columns - i);
    });
  } else {
    multiply([=](Index o, Index i, Floats sum) FASTBDL_LAMBDA {
      float* slot = to + o * stride + i;
      store(slot, add ? load(slot) + sum : sum);
    });
  }
}

// dW (+)= dz h^T, from h^T in panels.
inline void weight_gradient(const Layer& layer, const float* dz, Panels transposed, Block block,
                            float* dw, bool add) {
  const Index step = left_rows(layer.outputs, block.stride);
  for (Index unit = 0; unit < layer.outputs; unit += step) {
    for (Index first = 0; first < layer.inputs; first += kTileColumns) {
      weight_gradient_panel(layer, dz, transposed.panel(first), block, first, unit,
                            std::min(step, layer.outputs - unit), dw, add);
    }
  }
}

// Writes h^T to `to`, which holds block.padded() * round_up(units, kTileColumns) values.
inline Panels transpose_units(const float* h, Index units, Block block, float* to) {
  const Index panel_stride = block.padded() * kTileColumns;
  for (Index first = 0; first < units; first += kTileColumns) {
    transpose_block(h + first * block.stride, block.stride,
                    std::min<Index>(kTileColumns, units - first), block.padded(),
                    to + first * block.padded(), kTileColumns);
  }
  return {to, kTileColumns, panel_stride};
}

}  // namespace fastbdl
