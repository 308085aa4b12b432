// Classification errors of a chain with Gaussian weights (see backends/reference/errors.py).
//
// Activations are in panels, each (units, kPanel): a product streams through one in order, however
// many rows the block has.
#include <atomic>
#include <optional>

#include "classify.h"
#include "philox.h"
#include "sparse.h"

namespace fastbdl {
namespace {

constexpr Index kPanel = kTileColumns;
// The weights that are drawn, or reused by every panel, at one time: a part of L2.
constexpr Index kSlabValues = 60 << 10;
// A task should outlast the cost of handing it out, and not delay Ctrl-C. In multiply-adds.
constexpr Index kLeastWork = 1 << 21, kMostWork = Index(1) << 31;

// Where the vector that starts at `row` of `unit` lies in panels of `units` units.
FASTBDL_INLINE Index panel_offset(Index units, Index unit, std::size_t row) {
  return (row / kPanel * units + unit) * kPanel + row % kPanel;
}

Index slab_units(const Layer& layer) {
  const Index most = std::max<Index>(kSlabValues / layer.inputs, 4 * kTileRows);
  const Index even = ceil_div(layer.outputs, ceil_div(layer.outputs, most));
  return std::min(layer.outputs, round_up(even, kTileRows));
}

// `count` of the layer's units from `first` on, as a layer.
Layer slab_of(Layer layer, Index first, Index count) {
  layer.weight += first * layer.inputs;
  if (layer.bias >= 0) layer.bias += first;
  layer.outputs = std::min(count, layer.outputs - first);
  return layer;
}

// Some consecutive units of each panel of a block: `data` is the first, of `units` in a panel.
struct Units {
  float* data;
  Index units;

  float* panel(Index row) const { return data + row * units; }
  Units from(Index unit) const { return {data + unit * kPanel, units}; }
};

// Applies a slab to every panel of h.
void apply(const Layer& slab, const float* flat, Units h, Index rows, Units to) {
  for (Index row = 0; row < rows; row += kPanel) {
    float* const z = to.panel(row);
    forward_product(slab, flat, {h.panel(row), kPanel}, {kPanel, kPanel}, z);
    if (slab.activation != Activation::kRelu) activate_block(slab, z, slab.outputs * kPanel);
  }
}

Index mistakes(const Classification& problem, Units logits, Index first, Index rows) {
  Index wrong = 0;
  for (Index row = 0; row < rows; row += kPanel) {
    wrong += count_mistakes(logits.panel(row), problem.classes,
                            {std::min(kPanel, rows - row), kPanel}, problem.labels + first + row);
  }
  return wrong;
}

void count_errors(Array<const float, 1> mean, Array<const float, 1> std, Array<const float, 2> x,
                  Array<const Index, 1> labels, Array<const double, 2> table, NoiseFields fields,
                  Array<Index, 1> counts, int threads) {
  require(std.size() == mean.size() && counts.size() > 0, "mean, std and counts do not fit");
  const Classification problem(x, labels, table, mean.size());
  const Noise noise(fields);
  const Index draws = counts.size(), rows = problem.rows;

  const Layer& entry = problem.layers[0];

  // Applies a layer of `stack` draws from k on, as one layer, drawing a slab of weights at a time.
  // More than one draw must fit in one slab.
  const auto run_layer = [&](const Layer& layer, Index k, Index stack, Units h, Index count,
                             float* memory) {
    const Index step = slab_units(layer), biases = stack * step * layer.inputs;
    const Scratch<float> drawn(biases + stack * step);
    const auto sample = [&](Index index, Index size, Index place) {
      for (Index i = 0; i < stack; ++i) {
        noise.sample(k + i, index, size, mean.data() + index, std.data() + index,
                     &drawn[place + i * size]);
      }
      return place;
    };
    const Units to{memory, stack * layer.outputs};
    for (Index j = 0; j < layer.outputs; j += step) {
      Layer slab = slab_of(layer, j, step);
      slab.weight = sample(slab.weight, slab.outputs * slab.inputs, 0);
      if (slab.bias >= 0) slab.bias = sample(slab.bias, slab.outputs, biases);
      slab.outputs *= stack;
      apply(slab, drawn.data(), h, count, to.from(j));
    }
    return to;
  };
  // All draws have the same input. If the first layer is narrow, several share each read of it.
  const Index fit = std::min(kSlabValues / entry.inputs, Index{10 * kTileRows}) / entry.outputs;
  const Index most_stacked = std::max<Index>(fit, 1);

  // Each block of rows draws the weights again, at the price of about 50 rows, so blocks are tall.
  const Index fitting = (Index(1) << 21) / std::max(problem.widest, problem.inputs);
  const Index tallest =
      std::clamp<Index>(std::min(kMostWork / problem.weights, fitting), 256, 4096);
  const Index blocks =
      std::max(ceil_div(rows, tallest), std::min(ceil_div(threads, draws), ceil_div(rows, 64)));
  const Index height = round_up(ceil_div(rows, blocks), kPanel);
  // A block is packed once for a run of draws, at the price of about 50 units of the first layer.
  const Index work = std::clamp(4096 * problem.inputs * height, kLeastWork, 2 * kMostWork);
  const Index wanted = work / (problem.weights * height);
  const Index shares = round_up(ceil_div(draws, std::max<Index>(wanted, 1)), threads);
  const Index runs = std::min(draws, shares);

  parallel_for(ceil_div(rows, height) * runs, threads, [&](Index task) {
    const Index first = task / runs * height, count = std::min(height, rows - first);
    const Index size = height * problem.widest;
    const Scratch<float> packed(height * problem.inputs), later(2 * size);
    const Scratch<float> stacked(height * most_stacked * entry.outputs);
    pack_panels(problem.x + first * problem.inputs, count, problem.inputs, packed.data());
    const Index run = task % runs, length = draws / runs, extra = draws % runs;
    const Index begin = run * length + std::min(run, extra), end = begin + length + (run < extra);
    for (Index k = begin; k < end; k += most_stacked) {
      const Index stack = std::min(most_stacked, end - k);
      const Units all =
          run_layer(entry, k, stack, {packed.data(), entry.inputs}, count, stacked.data());
      for (Index i = 0; i < stack; ++i) {
        Units h = all.from(i * entry.outputs);
        for (std::size_t l = 1; l < problem.layers.size(); ++l) {
          h = run_layer(problem.layers[l], k + i, 1, h, count, &later[l % 2 * size]);
        }
        __atomic_fetch_add(counts.data() + k + i, mistakes(problem, h, first, count),
                           __ATOMIC_RELAXED);
      }
    }
  });
}

// The mean and the standard deviation of a layer's outputs, given its inputs h, which are lost.
void moments(const Layer& layer, const std::optional<SparseLayer>& sparse, const float* mean,
             const float* variance, float* h, Index rows, float* center, float* spread) {
  const Index step = slab_units(layer);
  const auto multiply = [&](const float* flat, float* to) {
    for (Index j = 0; j < layer.outputs; j += step) {
      apply(slab_of(without_activation(layer), j, step), flat, {h, layer.inputs}, rows,
            Units{to, layer.outputs}.from(j));
    }
  };
  if (!sparse || !sparse->moments(h, rows, center, spread)) {
    multiply(mean, center);
    square(h, rows * layer.inputs, h);
    multiply(variance, spread);
  }
  for (Index i = 0; i < rows * layer.outputs; i += kLanes)
    store(spread + i, sqrt(load(spread + i)));
}

Index count_row_errors(Array<const float, 1> mean, Array<const float, 1> std,
                       Array<const float, 2> x, Array<const Index, 1> labels,
                       Array<const double, 2> table, Index passes, NoiseFields fields,
                       int threads) {
  require(std.size() == mean.size() && passes > 0, "mean, std and passes do not fit");
  const Classification problem(x, labels, table, mean.size());
  const Noise noise(fields);
  const Scratch<float> variance(std.size());
  square(std.data(), std.size(), variance.data());
  const std::vector<Layer>& layers = problem.layers;
  std::vector<std::optional<SparseLayer>> sparse(layers.size());
  for (std::size_t l = 1; l < layers.size() && passes * problem.rows >= 256; ++l) {
    if (layers[l - 1].activation == Activation::kRelu && SparseLayer::suits(layers[l])) {
      sparse[l].emplace(layers[l], mean.data(), variance.data(), threads);
    }
  }
  const Index height = std::min<Index>(192, round_up(problem.rows, kPanel));
  const Index blocks = ceil_div(problem.rows, height);
  // Each run of passes computes the first layer's moments again, so runs are long and even.
  const Index later_weights = problem.weights - layers[0].inputs * layers[0].outputs;
  const Index longest =
      std::clamp<Index>(kMostWork / ((later_weights + 25 * problem.units) * height), 1,
                        ceil_div(passes * blocks, threads));
  const Index run = ceil_div(passes, ceil_div(passes, longest)), runs = ceil_div(passes, run);
  std::atomic<Index> errors{0};

  parallel_for(blocks * runs, threads, [&](Index task) {
    const Index first = task / runs * height, count = std::min(height, problem.rows - first);
    const Index rows = round_up(count, kPanel), size = rows * problem.widest;
    const Scratch<float> h(std::max(size, rows * problem.inputs)), kept(2 * size), later(2 * size);
    pack_panels(problem.x + first * problem.inputs, count, problem.inputs, h.data());
    const Index begin = task % runs * run;
    for (Index pass = begin; pass < std::min(passes, begin + run); ++pass) {
      Index unit = pass * problem.units;
      for (std::size_t l = 0; l < layers.size(); ++l) {
        const Layer& layer = layers[l];
        float *const center = (l ? later : kept).data(), *const spread = center + size;
        if (l || pass == begin) {
          moments(layer, sparse[l], mean.data(), variance.data(), h.data(), rows, center, spread);
        }
        for (Index j = 0; j < layer.outputs; ++j, ++unit) {
          noise.for_each(unit, first, rows, [&](Index row, Floats e, Index) FASTBDL_LAMBDA {
            const Index at = panel_offset(layer.outputs, j, row);
            store(&h[at], load(center + at) + load(spread + at) * e);
          });
        }
        activate_block(layer, h.data(), rows * layer.outputs);
      }
      errors += mistakes(problem, {h.data(), problem.classes}, first, count);
    }
  });
  return errors;
}

const Bindings bindings([](nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> release;
  const nb::arg in;
  module.def("count_errors", count_errors, in, in, in, in, in, in, nb::arg().noconvert(), in,
             release);
  module.def("count_row_errors", count_row_errors, release);
});

}  // namespace
}  // namespace fastbdl
