// Classification errors of a chain with Gaussian weights (see backends/reference/errors.py).
#include <atomic>
#include <limits>

#include "panels.h"
#include "philox.h"

namespace fastbdl {
namespace {

// The weights that are drawn, or reused by every panel, at one time: part of the second-level cache.
constexpr Index kSlabValues = 40 << 10;
// A task should outlast the cost of handing it out, and not delay Ctrl-C. In multiply-adds.
constexpr Index kLeastWork = 1 << 21, kMostWork = Index(1) << 31;

Index slab_units(const Layer& layer) {
  const Index most = std::max<Index>(kSlabValues / layer.inputs / kTileRows, 4) * kTileRows;
  return std::min(layer.outputs, round_up(ceil_div(layer.outputs, ceil_div(layer.outputs, most)), kTileRows));
}

struct Problem {
  std::vector<Layer> layers;
  const float *mean, *std, *x;
  const Index* labels;
  Index rows, inputs, width, weights = 0, units = 0;

  Problem(Array<const float, 1>& mean, Array<const float, 1>& std, Array<const float, 2>& x,
          Array<const Index, 1>& labels, Array<const double, 2>& table)
      : layers(read_layers(table, mean.size())), mean(mean.data()), std(std.data()), x(x.data()),
        labels(labels.data()), rows(x.shape(0)), inputs(x.shape(1)), width(widest(layers)) {
    require(std.size() == mean.size() && rows > 0 && Index(labels.size()) == rows &&
                inputs == layers[0].inputs,
            "mean, std, x and labels do not fit the chain");
    for (const Layer& layer : layers) weights += layer.inputs * layer.outputs, units += layer.outputs;
  }

  // The wrong rows among `count` from `first` on, given the block of their logits.
  Index mistakes(const float* logits, Index first, Index count) const {
    const Index classes = layers.back().outputs;
    Index right = 0;
    for (Index row = 0; row < count; row += kLanes) {
      const float* z = logits + panel_offset(classes, 0, row);
      Ints label = Ints{} - 1;
      if (row + kLanes <= count) {
        for (int i = 0; i < kLanes; ++i) label[i] = labels[first + row + i];
      } else {
        for (int i = 0; i < count - row; ++i) label[i] = labels[first + row + i];
      }
      Floats own{};
      Ints wins = label >= 0;
      if (classes == 1) {
        own = label == 1 ? load(z) : -load(z);
        wins &= own > 0;
      } else {
        for (int c = 0; c < classes; ++c) own = label == c ? load(z + c * kPanel) : own;
        for (int c = 0; c < classes; ++c) wins &= (own > load(z + c * kPanel)) | (label == c);
      }
      right += __builtin_popcount(lane_bits(wins & (own < std::numeric_limits<float>::infinity())));
    }
    return count - right;
  }
};

// Runs draw k on a block of rows, drawing a slab of weights at a time, and returns the logits.
const float* run_draw(const Problem& problem, const Noise& noise, Index k, const float* from,
                      Index rows, float* to, float* spare) {
  for (const Layer& layer : problem.layers) {
    const Index slab = slab_units(layer);
    const Scratch<float> drawn(slab * (layer.inputs + 1));
    float* const bias = layer.bias < 0 ? nullptr : drawn.data() + slab * layer.inputs;
    const auto sample = [&](Index index, Index count, float* into) {
      noise.sample(k, index, count, problem.mean + index, problem.std + index, into);
    };
    const bool relu = layer.activation == Activation::kRelu;
    for (Index j = 0; j < layer.outputs; j += slab) {
      const Index count = std::min(slab, layer.outputs - j);
      sample(layer.weight + j * layer.inputs, count * layer.inputs, drawn.data());
      if (bias) sample(layer.bias + j, count, bias);
      for (Index row = 0; row < rows; row += kPanel) {
        float* const z = to + panel_offset(layer.outputs, j, row);
        (relu ? multiply_panel<true> : multiply_panel<false>)(
            {drawn.data(), layer.inputs, 1}, bias, count, layer.inputs, from + row * layer.inputs, z);
        if (!relu) activate_block(layer, z, count * kPanel);
      }
    }
    from = to;
    std::swap(to, spare);
  }
  return from;
}

void count_errors(Array<const float, 1> mean, Array<const float, 1> std, Array<const float, 2> x,
                  Array<const Index, 1> labels, Array<const double, 2> table, NoiseFields fields,
                  Array<Index, 1> counts, int threads) {
  const Problem problem(mean, std, x, labels, table);
  const Noise noise(fields);
  const Index draws = counts.size(), rows = problem.rows;
  if (draws == 0) return;

  // Each block of rows draws the weights again, at the price of about 50 rows, so blocks are tall.
  const Index tallest = std::clamp<Index>(std::min(kMostWork / problem.weights, (Index(1) << 21) / std::max(problem.width, problem.inputs)), 256, 4096);
  const Index blocks = std::max(ceil_div(rows, tallest), std::min<Index>(ceil_div(threads, draws), ceil_div(rows, 64)));
  const Index height = round_up(ceil_div(rows, blocks), kPanel);
  // The rows are packed once for a run of draws, at the price of about eight units.
  const Index wanted = std::max(kLeastWork / (problem.weights * height), 256 * problem.inputs / problem.weights);
  const Index run = std::clamp<Index>(wanted, 1, ceil_div(draws * blocks, threads));
  const Index runs = ceil_div(draws, run);

  parallel_for(ceil_div(rows, height) * runs, threads, [&](Index task) {
    const Index first = task / runs * height, count = std::min(height, rows - first);
    const Scratch<float> packed(height * problem.inputs), a(height * problem.width), b(height * problem.width);
    pack_panels(problem.x + first * problem.inputs, count, problem.inputs, packed.data());
    for (Index k = task % runs * run; k < std::min(draws, (task % runs + 1) * run); ++k) {
      const float* logits = run_draw(problem, noise, k, packed.data(), count, a.data(), b.data());
      std::atomic_ref(counts.data()[k]) += problem.mistakes(logits, first, count);
    }
  });
}

// The mean and the standard deviation of a layer's outputs, given its inputs h and their squares.
void moments(const Layer& layer, const float* mean, const float* variance, const float* h,
             const float* squares, Index rows, float* center, float* spread) {
  const Index slab = slab_units(layer);
  const auto multiply = [&](const float* flat, const float* from, float* to) {
    for (Index j = 0; j < layer.outputs; j += slab) {
      for (Index row = 0; row < rows; row += kPanel) {
        multiply_panel<false>({flat + layer.weight + j * layer.inputs, layer.inputs, 1},
                              layer.bias < 0 ? nullptr : flat + layer.bias + j,
                              std::min(slab, layer.outputs - j), layer.inputs,
                              from + row * layer.inputs, to + panel_offset(layer.outputs, j, row));
      }
    }
  };
  multiply(mean, h, center);
  multiply(variance, squares, spread);
  for (Index i = 0; i < rows * layer.outputs; i += kLanes) store(spread + i, sqrt(load(spread + i)));
}

void square(const float* from, Index count, float* to) {
  for (Index i = 0; i < count; ++i) to[i] = from[i] * from[i];
}

Index count_row_errors(Array<const float, 1> mean, Array<const float, 1> std,
                       Array<const float, 2> x, Array<const Index, 1> labels,
                       Array<const double, 2> table, Index passes, NoiseFields fields, int threads) {
  const Problem problem(mean, std, x, labels, table);
  const Noise noise(fields);
  const Scratch<float> variance(std.size());
  square(problem.std, std.size(), variance.data());
  const Index height = std::min<Index>(192, round_up(problem.rows, kPanel));
  const Index blocks = ceil_div(problem.rows, height);
  const Index run = std::clamp<Index>(kMostWork / (2 * problem.weights * height), 1, ceil_div(passes * blocks, threads));
  const Index runs = ceil_div(passes, run);
  std::atomic<Index> errors{0};

  parallel_for(blocks * runs, threads, [&](Index task) {
    const Index first = task / runs * height, count = std::min(height, problem.rows - first);
    const Index rows = round_up(count, kPanel), size = rows * std::max(problem.width, problem.inputs);
    const Scratch<float> h(size), squares(size), sums(4 * rows * problem.width);
    float* const kept = sums.data();
    float* const later = kept + 2 * rows * problem.width;
    pack_panels(problem.x + first * problem.inputs, count, problem.inputs, h.data());
    const Index begin = task % runs * run;
    for (Index pass = begin; pass < std::min(passes, begin + run); ++pass) {
      Index unit = pass * problem.units;
      for (const Layer& layer : problem.layers) {
        float* const center = &layer == &problem.layers[0] ? kept : later;
        float* const spread = center + rows * problem.width;
        if (center == later || pass == begin) {
          square(h.data(), rows * layer.inputs, squares.data());
          moments(layer, problem.mean, variance.data(), h.data(), squares.data(), rows, center, spread);
        }
        for (Index j = 0; j < layer.outputs; ++j, ++unit) {
          noise.for_each(unit, first, rows, [&](Index row, Floats e, Index) FASTBDL_LAMBDA {
            const Index at = panel_offset(layer.outputs, j, row);
            store(h.data() + at, load(center + at) + load(spread + at) * e);
          });
        }
        activate_block(layer, h.data(), rows * layer.outputs);
      }
      errors += problem.mistakes(h.data(), first, count);
    }
  });
  return errors;
}

const Bindings bindings([](nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> release;
  const nb::arg in;
  module.def("count_errors", count_errors, in, in, in, in, in, in, nb::arg().noconvert(), in, release);
  module.def("count_row_errors", count_row_errors, release);
});

}  // namespace
}  // namespace fastbdl
