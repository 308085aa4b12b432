// One particle's forward and backward pass over a block of data rows that stays in cache.
#pragma once

#include "mlp_layer.h"

namespace fastbdl {

// What follows from the chain and the number of rows alone.
struct Network {
  struct Step : Layer {
    Index values, slopes;  // Where its units lie in a workspace. slopes < 0 if none are kept.
    // Whether a later layer shares the block, and so has written its gradient first.
    bool adds_weight, adds_bias;
  };
  std::vector<Step> steps;
  bool log_softmax, differentiates;
  Index inputs, outputs, widest = 0, units = 0, weights = 0;
  Index block_rows, stride;

  Network(const std::vector<Layer>& layers, bool log_softmax, bool differentiates, Index rows)
      : log_softmax(log_softmax),
        differentiates(differentiates),
        inputs(layers.front().inputs),
        outputs(layers.back().outputs) {
    for (const Layer& layer : layers) {
      widest = std::max(widest, layer.outputs);
      weights += layer.inputs * layer.outputs;
    }
    for (auto layer = layers.begin(); layer != layers.end(); ++layer) {
      Step step{*layer, units, -1, false, false};
      if (differentiates) {
        units += layer->outputs;
        // ReLU's slope follows from its value, except at the end, where a softmax overwrites that.
        const bool is_gate = layer->activation == Activation::kRelu && layer + 1 != layers.end();
        if (layer->activation != Activation::kIdentity && !is_gate) {
          step.slopes = std::exchange(units, units + layer->outputs);
        }
      } else {
        step.values = steps.size() % 2 * widest;
        units = 2 * widest;
      }
      for (auto later = layer + 1; later != layers.end(); ++later) {
        step.adds_weight |= later->weight == layer->weight;
        step.adds_bias |= later->bias == layer->bias;
      }
      steps.push_back(step);
    }
    // A block's activations should fit in L2 beside the weights and their gradient. If those do not
    // fit, each block reads them from further away, and longer blocks pay for that.
    const Index fitting = std::clamp<Index>((48 << 10) / units, 64, 256);
    const Index most = weights > (48 << 10) ? 256 : fitting / kTileColumns * kTileColumns;
    block_rows = round_up(ceil_div(rows, ceil_div(rows, most)), kTileColumns);
    stride = Block::stride_for(block_rows);
  }

  // A deep first layer takes its input in panels; a shallow one may need its rows whole.
  bool packs_inputs() const { return inputs > 64; }
};

// A block of inputs, laid out once for all particles: as x^T and, for dW, as x in panels.
struct Inputs {
  Block block;
  Panels by_unit, by_row;

  static Index values(const Network& net) {
    return round_up(net.inputs, kTileColumns) * net.stride * (1 + net.differentiates);
  }

  Inputs(const Network& net, Index rows, const float* memory) : block{rows, net.stride} {
    by_unit = net.packs_inputs() ? Panels{memory, kTileColumns, net.inputs * kTileColumns}
                                 : Panels{memory, net.stride};
    by_row = {memory + values(net) / 2, kTileColumns, rows * kTileColumns};
  }

  static void pack(const Network& net, const float* x, Index rows, float* memory) {
    const Inputs laid(net, rows, memory);
    const auto writable = [&](const float* place) { return memory + (place - memory); };
    for (Index row = 0; row < rows; row += kTileColumns) {
      transpose_block(x + row * net.inputs, net.inputs, std::min<Index>(kTileColumns, rows - row),
                      net.inputs, writable(laid.by_unit.panel(row)), laid.by_unit.stride);
    }
    for (Index row = 0; net.differentiates && row < rows; ++row) {
      for (Index i = 0; i < net.inputs; i += kLanes) {
        store(writable(laid.by_row.panel(i)) + row * kTileColumns + i % kTileColumns,
              load(x + row * net.inputs + i, net.inputs - i));
      }
    }
  }
};

// Subtracts from one vector of rows its largest logit, and returns the sum of the exponentials.
FASTBDL_INLINE Floats shift_logits(float* z, Index classes, Index stride) {
  Floats top = load(z), total{};
  for (Index c = 1; c < classes; ++c) top = max(top, load(z + c * stride));
  for (Index c = 0; c < classes; ++c) {
    const Floats shifted = load(z + c * stride) - top;
    store(z + c * stride, shifted);
    total += exp(shifted);
  }
  return total;
}

class Workspace {
 public:
  // Past the activations: two blocks of gradients, a transposed block, and room for dot_units.
  explicit Workspace(const Network& net)
      : net_(net),
        memory_(net.stride *
                (net.units + net.differentiates * (3 * net.widest + 2 * kTileColumns))) {}

  // Where the gradient in the outputs goes before `backward`.
  float* output_gradient() const { return at(net_.units); }

  // Returns the block of outputs.
  float* forward(const float* flat, const Inputs& x) const {
    const Block block = x.block;
    Panels h = x.by_unit;
    float* z = nullptr;
    for (const Network::Step& step : net_.steps) {
      z = at(step.values);
      Layer linear = step;
      if (step.slopes >= 0) linear.activation = Activation::kIdentity;
      forward_product(linear, flat, h, block, z);
      if (step.slopes >= 0 || step.activation > Activation::kRelu) activate(step, block);
      h = {z, block.stride};
    }
    for (Index row = 0; net_.log_softmax && row < block.rows; row += kLanes) {
      Floats shift = shift_logits(z + row, net_.outputs, block.stride);
      for (int lane = 0; lane < kLanes; ++lane) shift[lane] = std::log(shift[lane]);
      for (float* to = z + row; to < z + net_.outputs * block.stride; to += block.stride) {
        store(to, load(to) - shift);
      }
    }
    return z;
  }

  // Writes the block's gradient to `grad`, or adds it. Only the blocks of the layers are touched.
  void backward(const float* flat, const Inputs& x, float* grad, bool add) const {
    const Block block = x.block;
    float* dz = output_gradient();
    undo_output(block);
    bool has_bias_gradient = false;
    for (Index l = net_.steps.size(); l-- > 0;) {
      const Network::Step& step = net_.steps[l];
      const float* h = l ? at(net_.steps[l - 1].values) : x.by_unit.data;
      if (step.bias >= 0 && !has_bias_gradient) {
        dot_units(dz, step.outputs, nullptr, block, grad + step.bias, 1, add || step.adds_bias);
      }
      has_bias_gradient = l && step.outputs == 1;
      if (has_bias_gradient) {
        const Network::Step& below = net_.steps[l - 1];
        with_gate(below, [&](const float* kept, auto gate) {
          lone_unit_backward(step, flat, dz, at(below.values), block, kept, gate,
                             grad + step.weight, add || step.adds_weight,
                             below.bias >= 0 ? grad + below.bias : nullptr, add || below.adds_bias);
        });
        dz = at(below.values);
        continue;
      }
      if ((l || !net_.packs_inputs()) && prefers_dots(step, block.rows, l == 0)) {
        weight_gradient_by_dots(step, dz, h, block, grad + step.weight, add || step.adds_weight);
      } else {
        const Panels transposed =
            l ? transpose_units(h, step.inputs, block, at(net_.units + 2 * net_.widest)) : x.by_row;
        weight_gradient(step, dz, transposed, block, grad + step.weight, add || step.adds_weight);
      }
      if (l == 0) return;
      float* const dh = at(net_.units + (dz == output_gradient() ? net_.widest : 0));
      with_gate(net_.steps[l - 1], [&](const float* kept, auto gate) {
        backward_product(step, flat, dz, block, kept, dh, gate);
      });
      dz = dh;
    }
  }

 private:
  float* at(Index unit) const { return memory_.data() + unit * net_.stride; }

  void activate(const Network::Step& step, Block block) const {
    for (Index unit = 0; unit < step.outputs; ++unit) {
      if (step.slopes < 0) {
        activate_block(step, at(step.values + unit), block.padded());
      } else {
        activate_block(step, at(step.values + unit), at(step.slopes + unit), block.padded());
      }
    }
  }

  // Takes the gradient in the outputs back through the log-softmax and the last activation.
  void undo_output(Block block) const {
    const Network::Step& last = net_.steps.back();
    if (!net_.log_softmax && last.slopes < 0) return;
    for (Index row = 0; row < block.rows; row += kLanes) {
      Floats total{};
      for (Index c = 0; c < last.outputs; ++c) total += load(at(net_.units + c) + row);
      for (Index c = 0; c < last.outputs; ++c) {
        Floats gradient = load(at(net_.units + c) + row);
        if (net_.log_softmax) gradient -= exp(load(at(last.values + c) + row)) * total;
        if (last.slopes >= 0) gradient *= load(at(last.slopes + c) + row);
        store(at(net_.units + c) + row, gradient);
      }
    }
  }

  // Calls body(kept, gate), where gate(gradient, a place in kept) goes back through an activation.
  template <class Body>
  FASTBDL_INLINE void with_gate(const Network::Step& step, const Body& body) const {
    if (step.slopes >= 0) {
      body(at(step.slopes),
           [](Floats sum, const float* slope) FASTBDL_LAMBDA { return sum * load(slope); });
    } else {
      // Every comparison with NaN fails, which leaves the gate of an identity open.
      const Floats closed = splat(step.activation == Activation::kRelu ? 0.0f : NAN);
      body(at(step.values), [closed](Floats sum, const float* value)
                                FASTBDL_LAMBDA { return load(value) <= closed ? Floats{} : sum; });
    }
  }

  const Network& net_;
  Scratch<float> memory_;
};

}  // namespace fastbdl
