// A step of bound optimisation (see backends/reference/training.py). With e a normal, each layer is
//   h' = activation(m + sqrt(v) e),    m = W h + b,    v = V h^2 + c,
// where (W, b) are the weights' means and (V, c) their variances.
#include <nanobind/stl/vector.h>

#include "classify.h"
#include "philox.h"

namespace fastbdl {
namespace {

// Less work than this, in multiply-adds, does not pay for waking a thread.
constexpr Index kLeastParallelWork = 1 << 17;

// The passes over rows and the sums over them are separate tasks, so that no result depends on how
// either is shared among threads.
class Step {
 public:
  Step(const Classification& problem, const float* gaussian, Index size)
      : problem_(problem),
        mean_(gaussian),
        variance_(gaussian + size),
        all_{problem.rows, Block::stride_for(round_up(problem.rows, kTileColumns))},
        memory_((kArrays * problem.units + kLanes) * all_.stride) {
    for (Index unit = 0; const Layer& layer : problem.layers) {
      first_units_.push_back(std::exchange(unit, unit + layer.outputs));
    }
  }

  void forward(const Noise& noise, Index first, Index rows) const {
    const Block block{rows, all_.stride};
    const Index padded = round_up(rows, kTileColumns);
    const Scratch<float> packed(padded * std::max(problem_.inputs, problem_.widest));
    pack_panels(problem_.x + first * problem_.inputs, rows, problem_.inputs, packed.data());
    for (Index l = 0; const Layer& layer : problem_.layers) {
      const Panels h{packed.data(), kTileColumns, layer.inputs * kTileColumns};
      forward_product(without_activation(layer), mean_, h, block, at(kValues, l) + first);
      square(packed.data(), padded * layer.inputs, packed.data());
      forward_product(without_activation(layer), variance_, h, block, at(kByVariance, l) + first);
      for (Index j = 0; j < layer.outputs; ++j) {
        float *z = at(kValues, l, j) + first, *gain = at(kByVariance, l, j) + first;
        noise.for_each(first_units_[l] + j, first, block.padded(),
                       [=](Index row, Floats e, Index) FASTBDL_LAMBDA {
                         const Floats v = load(gain + row), spread = sqrt(v);
                         store(z + row, load(z + row) + spread * e);
                         store(gain + row, v > 1e-36f ? 0.5f * e / spread : Floats{});
                       });
        activate_block(layer, z, at(kSlopes, l, j) + first, block.padded());
        for (Index row = 0; row < block.padded(); row += kLanes) {
          store(
              &packed[(row / kTileColumns * layer.outputs + j) * kTileColumns + row % kTileColumns],
              load(z + row));
        }
      }
      ++l;
    }
  }

  Index mistakes() const {
    return count_mistakes(at(kValues, last()), problem_.classes, all_, problem_.labels);
  }

  // Writes the surrogate's gradient in the logits, which are lost.
  void differentiate_loss(float sharpness, float exponent) const {
    const Index classes = problem_.classes, stride = all_.stride;
    float *const z = at(kValues, last()), *const dz = at(kByMean, last());
    // One logit z stands for the centred pair (-z / 2, z / 2), of which only the second is stored.
    const bool single = classes == 1;
    const auto each_vector = [&](auto body) {
      double total = 0;
      for (Index row = 0; row < all_.rows; row += kLanes) {
        total +=
            sum_lanes(body(z + row, dz + row, load_labels(problem_.labels + row, all_.rows - row)));
      }
      return total;
    };
    const double squares = each_vector([&](float* z, float*, Ints label) {
      Floats middle{}, total{};
      for (Index c = 0; c < classes; ++c) middle += load(z + c * stride) / float(classes + single);
      for (Index c = 0; c < classes; ++c) {
        const Floats centred = label >= 0 ? load(z + c * stride) - middle : Floats{};
        store(z + c * stride, centred);
        total += centred * centred;
      }
      return total;
    });
    const double count = double(all_.rows) * classes, mean_square = squares / count + 1e-30;
    const float factor = sharpness / std::sqrt(mean_square);
    const double along = each_vector([&](float* z, float* dz, Ints label) {
      Floats top = single ? abs(load(z)) : load(z), total{};
      for (Index c = 1; c < classes; ++c) top = max(top, load(z + c * stride));
      Floats own = -load(z), sum = single ? exp((own - top) * factor) : Floats{};
      for (int c = 0; c < classes; ++c) {
        own = label == c + single ? load(z + c * stride) : own;
        store(dz + c * stride, exp((load(z + c * stride) - top) * factor));
        sum += load(dz + c * stride);
      }
      Floats log_p = (own - top) * factor;
      for (int lane = 0; lane < kLanes; ++lane) log_p[lane] -= std::log(sum[lane]);
      const Floats weight = label >= 0 ? exp(exponent * log_p) * (factor / all_.rows) : Floats{};
      for (int c = 0; c < classes; ++c) {
        const Floats p = load(dz + c * stride) / sum;
        const Floats slope = weight * (label == c + single ? p - 1.0f : p);
        store(dz + c * stride, slope);
        total += slope * load(z + c * stride);
      }
      return total;
    });
    // Dividing by the root mean square takes away the gradient's part along the logits themselves.
    const float pull = along / (count * mean_square);
    each_vector([&](float* z, float* dz, Ints) {
      for (Index c = 0; c < classes; ++c) {
        store(dz + c * stride, load(dz + c * stride) - pull * load(z + c * stride));
      }
      return Floats{};
    });
  }

  // From the gradient in the logits to that in each layer's m and v.
  void backward(Index first, Index rows) const {
    const Block block{rows, all_.stride};
    for (Index l = last(); l >= 0; --l) {
      const Layer& layer = problem_.layers[l];
      for (Index j = 0; j < layer.outputs; ++j) {
        float *dm = at(kByMean, l, j) + first, *dv = at(kByVariance, l, j) + first;
        const float* slopes = at(kSlopes, l, j) + first;
        for (Index row = 0; row < block.padded(); ++row) dv[row] *= dm[row] *= slopes[row];
      }
      if (l == 0) return;
      float* const dh = at(kByMean, l - 1) + first;
      backward_product(layer, variance_, at(kByVariance, l) + first, block,
                       at(kValues, l - 1) + first, dh,
                       [](Floats sum, const float* h) FASTBDL_LAMBDA { return 2 * sum * load(h); });
      backward_product(layer, mean_, at(kByMean, l) + first, block, dh, dh,
                       [](Floats sum, const float* part)
                           FASTBDL_LAMBDA { return sum + load(part); });
    }
  }

  // The gradient in layer l's weights from inputs `first` to `end`; with the first, in its bias
  // too.
  void sum_over_rows(Index l, Index first, Index end, float* by_mean, float* by_variance) const {
    const Layer& layer = problem_.layers[l];
    const Index panel = all_.padded() * kTileColumns, panels = ceil_div(end - first, kTileColumns);
    const Scratch<float> packed(panels * panel);
    if (l > 0) transpose_units(at(kValues, l - 1, first), end - first, all_, packed.data());
    for (Index row = 0; l == 0 && row < all_.rows; ++row) {
      for (Index i = 0; i < end - first; i += kLanes) {
        store(&packed[i / kTileColumns * panel + row * kTileColumns + i % kTileColumns],
              load(problem_.x + row * layer.inputs + first + i, end - first - i));
      }
    }
    const Index step = left_rows(layer.outputs, all_.stride);
    for (const auto& [array, grad] : {std::pair{kByMean, by_mean}, {kByVariance, by_variance}}) {
      if (array == kByVariance) square(packed.data(), panels * panel, packed.data());
      for (Index unit = 0; unit < layer.outputs; unit += step) {
        for (Index p = 0; p < panels; ++p) {
          weight_gradient_panel(layer, at(array, l), &packed[p * panel], all_,
                                first + p * kTileColumns, unit,
                                std::min(step, layer.outputs - unit), grad + layer.weight, false);
        }
      }
      if (first == 0 && layer.bias >= 0) {
        dot_units(at(array, l), layer.outputs, nullptr, all_, grad + layer.bias, 1, false);
      }
    }
  }

 private:
  // For each unit: h', the activation's slope, and the gradients in m and v. Before the backward
  // pass the last holds the slope of m + sqrt(v) e in v.
  enum Kind { kValues, kSlopes, kByMean, kByVariance, kArrays };

  float* at(Kind kind, Index layer, Index unit = 0) const {
    return &memory_[(Index(kind) * problem_.units + first_units_[layer] + unit) * all_.stride];
  }
  Index last() const { return problem_.layers.size() - 1; }

  const Classification& problem_;
  const float *const mean_, *const variance_;
  const Block all_;
  const Scratch<float> memory_;
  std::vector<Index> first_units_;
};

void surrogate_gradient(Array<const float, 2> gaussian, Array<const float, 2> x,
                        Array<const Index, 1> labels, Array<const double, 2> table,
                        NoiseFields fields, float sharpness, float exponent, Array<float, 2> grad,
                        Array<Index, 1> errors, int threads) {
  const Index size = gaussian.shape(1);
  require(gaussian.shape(0) == 2 && grad.shape(0) == 2 && grad.size() == gaussian.size() &&
              errors.size() == 1,
          "gaussian, grad and errors do not fit");
  const Classification problem(x, labels, table, size);
  const Noise noise(fields);
  const Step step(problem, gaussian.data(), size);
  const Index rows = problem.rows;
  if (rows * (problem.weights + 20 * problem.units) < kLeastParallelWork) threads = 1;

  // A large W is read from far away once for each block, which favours taller blocks.
  const Index tallest = problem.weights > (1 << 17) ? 128 : 64;
  const Index blocks = round_up(ceil_div(rows, tallest), threads);
  const Index height = round_up(ceil_div(rows, blocks), std::max(kTileColumns, 16));
  const auto each_block = [&](auto body) {
    parallel_for(ceil_div(rows, height), threads,
                 [&](Index b) { body(b * height, std::min(height, rows - b * height)); });
  };
  each_block([&](Index first, Index count) { step.forward(noise, first, count); });
  errors.data()[0] += step.mistakes();
  {
    const FlushDenormals flush;
    step.differentiate_loss(sharpness, exponent);
  }
  each_block([&](Index first, Index count) { step.backward(first, count); });

  constexpr Index kInputs = 64;
  std::vector<std::pair<Index, Index>> tasks;
  for (Index l = 0; const Layer& layer : problem.layers) {
    for (Index first = 0; first < layer.inputs; first += kInputs) tasks.emplace_back(l, first);
    ++l;
  }
  parallel_for(tasks.size(), threads, [&](Index task) {
    const auto [l, first] = tasks[task];
    step.sum_over_rows(l, first, std::min(first + kInputs, problem.layers[l].inputs), grad.data(),
                       grad.data() + size);
  });
}

void update_posterior(Array<float, 2> gaussian, Array<const float, 2> grad, Array<float, 3> state,
                      Array<const float, 1> center, std::vector<Index> sizes,
                      std::vector<float> scales, float kl_weight, std::array<float, 2> rates,
                      Array<float, 2> totals, int threads) {
  const Index d = center.size();
  struct Part {
    Index group, first, end;
    float kl = 0, slope = 0;
  };
  constexpr Index kPartWeights = 4096;
  std::vector<Part> parts;
  Index end = 0;
  for (Index group = 0; const Index size : sizes) {
    for (Index first = std::exchange(end, end + size); first < end; first += kPartWeights) {
      parts.push_back({group, first, std::min(end, first + kPartWeights)});
    }
    ++group;
  }
  require(end == d && Index(gaussian.size()) == 2 * d && Index(grad.size()) == 2 * d &&
              Index(state.size()) == 6 * d && scales.size() == sizes.size() &&
              totals.size() == 2 * sizes.size(),
          "the posterior's arrays do not fit");

  parallel_for(parts.size(), d > kPartWeights ? threads : 1, [&](Index task) {
    Part& part = parts[task];
    const float scale = scales[part.group];
    float *const out = gaussian.data(), *const held = state.data();
    const float *const by = grad.data(), *const origin = center.data();
    Floats kl{}, slope{};
    const auto advance = [&](Index i, Index lanes) FASTBDL_LAMBDA {
      const auto adam = [&](Index k, Floats gradient) FASTBDL_LAMBDA {
        float *first = held + (2 + k) * d + i, *second = held + (4 + k) * d + i;
        const Floats m = 0.9f * load(first, lanes) + 0.1f * gradient;
        const Floats v = 0.99f * load(second, lanes) + 0.01f * gradient * gradient;
        store(first, m, lanes), store(second, v, lanes);
        return rates[k] * m / (sqrt(v) + 1e-15f);
      };
      Floats a = load(held + i, lanes), r = load(held + d + i, lanes);
      const Floats by_a = scale * load(by + i, lanes);
      const Floats by_r = 2 * load(out + d + i, lanes) * load(by + d + i, lanes);
      slope += by_a * a + by_r;
      a -= adam(0, by_a + kl_weight * a);
      r = max(splat(-12.0f), r - adam(1, by_r + kl_weight * (exp(2 * r) - 1.0f)));
      const Floats ratio = exp(2 * r);
      kl += a * a + ((ratio - 1.0f) - 2 * r);
      store(held + i, a, lanes), store(held + d + i, r, lanes);
      store(out + i, load(origin + i, lanes) + scale * a, lanes);
      store(out + d + i, scale * scale * ratio, lanes);
    };
    Index i = part.first;
    for (const Index stop = part.end - kLanes; i <= stop; i += kLanes) advance(i, kLanes);
    if (i < part.end) advance(i, part.end - i);
    part.kl = sum_lanes(kl) / 2, part.slope = sum_lanes(slope);
  });
  for (const Part& part : parts) totals.data()[2 * part.group] = 0;
  for (const Part& part : parts) {
    totals.data()[2 * part.group] += part.kl;
    totals.data()[2 * part.group + 1] += part.slope;
  }
}

const Bindings bindings([](nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> release;
  const nb::arg in;
  const auto out = nb::arg().noconvert();
  module.def("surrogate_gradient", surrogate_gradient, in, in, in, in, in, in, in, out, out, in,
             release);
  module.def("update_posterior", update_posterior, out, in, out, in, in, in, in, in, out, in,
             release);
});

}  // namespace
}  // namespace fastbdl
