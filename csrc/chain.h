// A chain of Linear layers over a flat weight vector (see backends/chain.py), and its activations.
#pragma once

#include <vector>

#include "runtime.h"
#include "vmath.h"

namespace fastbdl {

enum class Activation { kIdentity, kRelu, kLeakyRelu, kTanh, kSigmoid, kGelu, kGeluTanh, kSilu };

struct Layer {
  Index inputs, outputs;
  Index weight, bias;  // Offsets in the flat vector. bias is negative for a layer without one.
  Activation activation;
  float argument;
};

// Reads Chain.table, and checks that the layers fit each other and a flat vector of `size` values.
inline std::vector<Layer> read_layers(const Array<const double, 2>& table, Index size) {
  require(table.shape(0) > 0 && table.shape(1) == 6, "a chain's table must be (layers, 6)");
  std::vector<Layer> layers;
  layers.reserve(table.shape(0));
  for (const double* row = table.data(); layers.size() < table.shape(0); row += 6) {
    const Layer layer{Index(row[0]), Index(row[1]),           Index(row[2]),
                      Index(row[3]), Activation(int(row[4])), float(row[5])};
    require(layer.inputs > 0 && layer.outputs > 0 && layer.weight >= 0 &&
                layer.weight + layer.inputs * layer.outputs <= size &&
                (layer.bias < 0 || layer.bias + layer.outputs <= size),
            "a layer lies outside the flat vector");
    require(layers.empty() || layers.back().outputs == layer.inputs, "the layers do not fit");
    layers.push_back(layer);
  }
  return layers;
}

// A function's value and its derivative. The compiler drops whichever goes unused.
struct Activated {
  Floats value, slope;
};

FASTBDL_INLINE Activated sigmoid(Floats z) {
  const Floats tail = exp(-abs(z)), upper = 1.0f / (1.0f + tail), lower = tail * upper;
  return {z > 0 ? upper : lower, upper * lower};
}

// Values and slopes are within 5e-7 max(1, |z|) of the exact ones. The value of NaN is NaN.
template <Activation Kind>
FASTBDL_INLINE Activated activate(Floats z, float argument) {
  const Floats zero{}, one = splat(1.0f);
  if constexpr (Kind == Activation::kIdentity) {
    return {z, one};
  } else if constexpr (Kind == Activation::kRelu) {
    return {max(zero, z), z <= 0 ? zero : one};
  } else if constexpr (Kind == Activation::kLeakyRelu) {
    const Floats slope = z > 0 ? one : splat(argument);
    return {z * slope, slope};
  } else if constexpr (Kind == Activation::kTanh) {
    // 1 - tail cancels near 0, where the Taylor series keeps the error relative.
    const Floats tail = exp2(abs(z) * (-2 * kLog2E)), far = (1.0f - tail) / (1.0f + tail);
    const Floats near =
        z * polynomial(z * z, 1.0f, -1.0f / 3, 2.0f / 15, -17.0f / 315, 62.0f / 2835);
    const Floats value = abs(z) < 0.33f ? near : z < 0 ? -far : far;
    return {value, 1.0f - value * value};
  } else if constexpr (Kind == Activation::kSigmoid) {
    return sigmoid(z);
  } else if constexpr (Kind == Activation::kGelu) {
    // The normal tail by Abramowitz & Stegun 26.2.17, whose density also serves the slope.
    const Floats density = 0.3989422804f * exp2(z * z * (-0.5f * kLog2E));
    const Floats t = 1.0f / (1.0f + 0.2316419f * abs(z));
    const Floats tail =
        density * t *
        polynomial(t, 0.319381530f, -0.356563782f, 1.781477937f, -1.821255978f, 1.330274429f);
    const Floats cdf = z > 0 ? 1.0f - tail : tail;
    return {z * cdf, cdf + z * density};
  } else if constexpr (Kind == Activation::kGeluTanh) {
    // (1 + tanh u) / 2 = sigmoid(2 u).
    constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;
    const Activated gate = sigmoid(z * (kLinear + kCubic * z * z));
    return {z * gate.value, gate.value + z * gate.slope * (kLinear + 3 * kCubic * z * z)};
  } else {
    const Activated gate = sigmoid(z);
    return {z * gate.value, gate.value + z * gate.slope};
  }
}

// Calls body(f), where f(z) is the layer's activation of a vector, compiled for that kind alone.
template <class Body>
FASTBDL_INLINE void with_activation(const Layer& layer, Body&& body) {
  constexpr int kKinds = int(Activation::kSilu) + 1;
  with_constant<kKinds>(int(layer.activation) + 1, [&](auto kind) FASTBDL_LAMBDA {
    body([argument = layer.argument](Floats z) FASTBDL_LAMBDA {
      return activate<Activation(decltype(kind)::value - 1)>(z, argument);
    });
  });
}

// Applies the layer's activation in place to `count` values, a whole number of vectors.
inline void activate_block(const Layer& layer, float* values, Index count) {
  if (layer.activation == Activation::kIdentity) return;
  with_activation(layer, [&](auto f) FASTBDL_LAMBDA {
    for (Index i = 0; i < count; i += kLanes) store(values + i, f(load(values + i)).value);
  });
}

// The same, and keeps the derivatives in `slopes`.
inline void activate_block(const Layer& layer, float* values, float* slopes, Index count) {
  with_activation(layer, [&](auto f) FASTBDL_LAMBDA {
    for (Index i = 0; i < count; i += kLanes) {
      const Activated result = f(load(values + i));
      store(values + i, result.value);
      store(slopes + i, result.slope);
    }
  });
}

}  // namespace fastbdl
