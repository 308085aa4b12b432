// What the error estimators and bound optimisation share. Blocks are as in mlp_layer.h.
#pragma once

#include "mlp_layer.h"

namespace fastbdl {

// Writes x^T as (rows / kTileColumns, units, kTileColumns), with zeros past the last row.
inline Panels pack_panels(const float* x, Index rows, Index units, float* to) {
  const Index whole = rows / kTileColumns * kTileColumns;
  if (whole < rows) std::fill_n(to + whole * units, kTileColumns * units, 0.0f);
  for (Index row = 0; row < rows; row += kTileColumns) {
    transpose_block(x + row * units, units, std::min<Index>(kTileColumns, rows - row), units,
                    to + row * units, kTileColumns);
  }
  return {to, kTileColumns, units * kTileColumns};
}

inline void square(const float* from, Index count, float* to) {
  for (Index i = 0; i < count; ++i) to[i] = from[i] * from[i];
}

// The layer's sums alone.
inline Layer without_activation(Layer layer) {
  layer.activation = Activation::kIdentity;
  return layer;
}

// The first min(count, kLanes) labels, then -1.
FASTBDL_INLINE Ints load_labels(const Index* labels, Index count) {
  Ints label = Ints{} - 1;
  if (count >= kLanes) {
    for (int i = 0; i < kLanes; ++i) label[i] = labels[i];
  } else {
    for (int i = 0; i < count; ++i) label[i] = labels[i];
  }
  return label;
}

// The wrong rows of a block of logits, by the rule of `mistakes` in backends/reference/errors.py.
inline Index count_mistakes(const float* logits, Index classes, Block block, const Index* labels) {
  Index right = 0;
  for (Index row = 0; row < block.rows; row += kLanes) {
    const float* z = logits + row;
    const Ints label = load_labels(labels + row, block.rows - row);
    Floats own{};
    Ints wins = label >= 0;
    if (classes == 1) {
      own = label == 1 ? load(z) : -load(z);
      wins &= own > 0;
    } else {
      for (int c = 0; c < classes; ++c) own = label == c ? load(z + c * block.stride) : own;
      for (int c = 0; c < classes; ++c) wins &= (own > load(z + c * block.stride)) | (label == c);
    }
    right += __builtin_popcount(lane_bits(wins & (own < std::numeric_limits<float>::infinity())));
  }
  return block.rows - right;
}

// A chain and the rows that it is to classify.
struct Classification {
  std::vector<Layer> layers;
  const float* x;
  const Index* labels;
  Index rows, inputs, classes, widest = 0, weights = 0, units = 0;

  Classification(const Array<const float, 2>& x, const Array<const Index, 1>& labels,
                 const Array<const double, 2>& table, Index size)
      : layers(read_layers(table, size)),
        x(x.data()),
        labels(labels.data()),
        rows(x.shape(0)),
        inputs(x.shape(1)),
        classes(layers.back().outputs) {
    require(rows > 0 && Index(labels.size()) == rows && inputs == layers[0].inputs,
            "x and labels do not fit the chain");
    for (const Layer& layer : layers) {
      widest = std::max(widest, layer.outputs);
      weights += layer.inputs * layer.outputs;
      units += layer.outputs;
    }
  }
};

}  // namespace fastbdl
