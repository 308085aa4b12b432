// The primitives of backends/reference/mlp.py: shares particles and blocks of rows among threads.
//
// A gradient is the sum of its blocks' gradients, taken in order, whichever threads compute them.
#include "mlp_block.h"

namespace fastbdl {
namespace {

using Matrix = Array<const float, 2>;
using Table = Array<const double, 2>;

// A wave of blocks is laid out once and then visits every particle. These bound its memory, and
// the multiply-adds of one task, since Ctrl-C waits for a task's end.
constexpr Index kWaveValues = 1 << 19, kMostTaskWork = Index(1) << 30;
// Less work than this does not pay for waking a thread.
constexpr Index kLeastTaskWork = 1 << 17;
// The memory for the gradients of blocks that different threads compute for one particle.
constexpr Index kPartialValues = 1 << 24;

constexpr Index kParticlesPerPacking = 32;

struct Task {
  Workspace space;
  const float* packed;  // The wave's blocks of inputs.
};

class Batch {
 public:
  const Index n, d, rows;
  const Network net;

  Batch(const Matrix& weights, const Matrix& x, const Table& table, bool log_softmax,
        bool differentiates, int threads)
      : n(weights.shape(0)),
        d(weights.shape(1)),
        rows(std::max<Index>(x.shape(0), 1)),
        net(read_layers(table, d), log_softmax, differentiates, rows),
        weights_(weights.data()),
        x_(x.data()),
        threads_(threads),
        blocks_(ceil_div(rows, net.block_rows)),
        block_work_(net.block_rows * (net.weights + 8 * net.units) * (differentiates ? 3 : 1)),
        wave_(std::clamp<Index>(
            std::min(kWaveValues / Inputs::values(net), kMostTaskWork / block_work_),
            std::min<Index>(ceil_div(threads, n), blocks_), blocks_)),
        packs_in_tasks_(blocks_ == 1 && !net.packs_inputs() && n >= 4 * threads),
        packed_(wave_ * Inputs::values(net)) {
    require(n > 0 && x.shape(0) > 0 && Index(x.shape(1)) == net.inputs, "x must be (rows, inputs)");
  }

  // Calls write(particle, first row, block, outputs) for every block.
  template <class Write>
  void forward(const Write& write) {
    for_each_wave([&](Index count) {
      share(count * n, block_work_, [&](const Task& task, Index item) {
        const Index particle = item / count, b = item % count;
        const Inputs x = inputs(task, b);
        write(particle, first_row(b), x.block, task.space.forward(weights_ + particle * d, x));
      });
    });
  }

  // loss(particle, first row, block, outputs, gradient) returns a block's part of the loss and
  // writes its gradient in the outputs. `losses` may be null.
  template <class Loss>
  void differentiate(const Loss& loss, float* losses, float* grad) {
    std::vector<double> totals(n);
    const auto gaps = unused_columns();
    const auto run = [&](const Task& task, Index particle, Index b, float* to, bool add) {
      const Workspace& space = task.space;
      const Inputs x = inputs(task, b);
      const float* flat = weights_ + particle * d;
      const double value =
          loss(particle, first_row(b), x.block, space.forward(flat, x), space.output_gradient());
      if (!add) {
        for (const auto& [begin, end] : gaps) std::fill(to + begin, to + end, 0.0f);
      }
      space.backward(flat, x, to, add);
      return value;
    };
    prefer_huge_pages(grad, n * d * sizeof(float));
    for_each_wave([&](Index count) {
      // Particles that would leave most threads idle in the last round are split by blocks.
      const bool splits =
          count > 1 && n < 4 * threads_ && n % threads_ * count * d <= kPartialValues;
      const Index whole = splits ? n - n % threads_ : n;
      share(whole, count * block_work_, [&](const Task& task, Index particle) {
        double total = totals[particle];
        for (Index b = 0; b < count; ++b) {
          total += run(task, particle, b, grad + particle * d, start_ + b > 0);
        }
        totals[particle] = total;
      });
      if (whole == n) return;
      const Index parts = (n - whole) * count;
      const Scratch<float> partials(parts * d);
      std::vector<double> values(parts);
      share(parts, block_work_, [&](const Task& task, Index part) {
        values[part] = run(task, whole + part / count, part % count, &partials[part * d], false);
      });
      for (Index part = 0; part < parts; ++part) totals[whole + part / count] += values[part];
      add_partials(partials.data(), n - whole, count, grad + whole * d);
    });
    if (losses) std::copy(totals.begin(), totals.end(), losses);
  }

 private:
  Index first_row(Index b) const { return (start_ + b) * net.block_rows; }
  Index rows_in(Index b) const { return std::min(net.block_rows, rows - first_row(b)); }
  float* packed(Index b) const { return &packed_[b * Inputs::values(net)]; }
  Inputs inputs(const Task& task, Index b) const {
    return {net, rows_in(b), task.packed + b * Inputs::values(net)};
  }

  template <class Body>
  void for_each_wave(const Body& body) {
    for (start_ = 0; start_ < blocks_; start_ += wave_) {
      const Index count = std::min(wave_, blocks_ - start_);
      const bool is_large = 8 * count * Inputs::values(net) > kLeastTaskWork;
      parallel_for(packs_in_tasks_ ? 0 : count, is_large ? threads_ : 1, [&](Index b) {
        Inputs::pack(net, x_ + first_row(b) * net.inputs, rows_in(b), packed(b));
      });
      body(count);
    }
  }

  // Runs body(task, item) for each item, several to a task if each is little work.
  template <class Body>
  void share(Index items, Index work, const Body& body) const {
    Index group = ceil_div(kLeastTaskWork, work);
    if (packs_in_tasks_) {
      const Index most = std::clamp<Index>(kMostTaskWork / work, 1, kParticlesPerPacking);
      group = std::max(group, ceil_div(items, round_up(ceil_div(items, most), threads_)));
    }
    parallel_for(ceil_div(items, group), threads_, [&](Index number) {
      const Scratch<float> own(packs_in_tasks_ ? Inputs::values(net) : 1);
      if (packs_in_tasks_) Inputs::pack(net, x_, rows, own.data());
      const Task task{Workspace(net), (packs_in_tasks_ ? own : packed_).data()};
      for (Index item = number * group; item < std::min(items, (number + 1) * group); ++item) {
        body(task, item);
      }
    });
  }

  void add_partials(const float* partials, Index particles, Index count, float* grad) const {
    constexpr Index kColumns = 4096;
    const Index ranges = ceil_div(d, kColumns);
    parallel_for(particles * ranges, threads_, [&](Index task) {
      const Index particle = task / ranges, begin = task % ranges * kColumns;
      float* to = grad + particle * d;
      for (Index b = 0; b < count; ++b) {
        const float* from = partials + (particle * count + b) * d;
        const Index end = std::min(d, begin + kColumns);
        if (start_ + b == 0) {
          std::copy(from + begin, from + end, to + begin);
        } else {
          for (Index i = begin; i < end; ++i) to[i] += from[i];
        }
      }
    });
  }

  std::vector<std::pair<Index, Index>> unused_columns() const {
    std::vector<std::pair<Index, Index>> used{{d, d}}, gaps;
    for (const Layer& layer : net.steps) {
      used.emplace_back(layer.weight, layer.weight + layer.inputs * layer.outputs);
      if (layer.bias >= 0) used.emplace_back(layer.bias, layer.bias + layer.outputs);
    }
    std::sort(used.begin(), used.end());
    Index covered = 0;
    for (const auto& [begin, end] : used) {
      if (begin > covered) gaps.emplace_back(covered, begin);
      covered = std::max(covered, end);
    }
    return gaps;
  }

  const float *const weights_, *const x_;
  const int threads_;
  const Index blocks_, block_work_, wave_;
  // One small block is quicker to lay out again than to fetch from another core's cache.
  const bool packs_in_tasks_;
  const Scratch<float> packed_;
  Index start_ = 0;  // The wave's first block.
};

// (rows, units) to a block, with zeros in the lanes past the last row.
void read_rows(const float* from, Index units, Block block, float* to) {
  if (units > 1) return transpose_block(from, units, block.rows, units, to, block.stride);
  for (Index row = 0; row < block.rows; row += kLanes)
    store(to + row, load(from + row, block.rows - row));
}

// A block to (rows, units).
void write_rows(const float* from, Index units, Block block, float* to) {
  if (units == 1) return void(std::copy_n(from, block.rows, to));
  for (Index row = 0; row < block.rows; row += kLanes) {
    for (Index unit = 0; unit < units; unit += kLanes) {
      Floats tile[kLanes];
      unroll<kLanes>([&](auto i) FASTBDL_LAMBDA {
        tile[i] = unit + i < units ? load(from + (unit + i) * block.stride + row) : Floats{};
      });
      transpose(tile);
      for (Index i = 0; i < std::min<Index>(kLanes, block.rows - row); ++i) {
        store(to + (row + i) * units + unit, tile[i], units - unit);
      }
    }
  }
}

double squared_error(const float* target, Index units, double scale, Block block, const float* z,
                     float* dz) {
  read_rows(target, units, block, dz);
  double total = 0;
  for (Index unit = 0; unit < units; ++unit, z += block.stride, dz += block.stride) {
    Floats squares{};
    for (Index row = 0; row < block.rows; row += kLanes) {
      const Floats error =
          lane_index() < int(block.rows - row) ? load(z + row) - load(dz + row) : Floats{};
      squares += error * error;
      store(dz + row, error * float(2 * scale));
    }
    total += sum_lanes(squares);
  }
  return total * scale;
}

double cross_entropy(const std::int64_t* labels, Index classes, double scale, Block block, float* z,
                     float* dz) {
  double total = 0;
  for (Index row = 0; row < block.rows; row += kLanes) {
    const Floats sums = shift_logits(z + row, classes, block.stride), inverse = 1.0f / sums;
    const Ints is_row = lane_index() < int(block.rows - row);
    Ints label{};
    // Each sum is in [1, classes], so their product needs one logarithm and cannot overflow.
    double product = 1;
    for (Index lane = 0; lane < std::min<Index>(kLanes, block.rows - row); ++lane) {
      const Index wanted = labels[row + lane];
      require(wanted >= 0 && wanted < classes, "a label lies outside the classes");
      label[lane] = wanted;
      product *= sums[lane];
      total -= z[wanted * block.stride + row + lane];
    }
    total += std::log(product);
    for (Index c = 0; c < classes; ++c) {
      const Floats probability = exp(load(z + c * block.stride + row)) * inverse;
      const Floats error = label == int(c) ? probability - 1.0f : probability;
      store(dz + c * block.stride + row, is_row ? error * float(scale) : Floats{});
    }
  }
  return total * scale;
}

template <class A, class... Sizes>
void require_shape(const A& array, Sizes... sizes) {
  std::size_t axis = 0;
  require(((Index(array.shape(axis++)) == sizes) && ...), "an array does not fit the chain");
}

void mlp_forward(const Matrix& weights, const Matrix& x, const Table& table, bool log_softmax,
                 const Array<float, 3>& output, int threads) {
  Batch batch(weights, x, table, log_softmax, false, threads);
  const Index units = batch.net.outputs;
  require_shape(output, batch.n, batch.rows, units);
  prefer_huge_pages(output.data(), output.nbytes());
  batch.forward([&](Index particle, Index row, Block block, const float* z) {
    write_rows(z, units, block, output.data() + (particle * batch.rows + row) * units);
  });
}

void mlp_backward(const Matrix& weights, const Matrix& x, const Table& table, bool log_softmax,
                  const Array<const float, 3>& grad_output, const Array<float, 2>& grad,
                  int threads) {
  Batch batch(weights, x, table, log_softmax, true, threads);
  const Index units = batch.net.outputs;
  require_shape(grad_output, batch.n, batch.rows, units);
  require_shape(grad, batch.n, batch.d);
  const auto loss = [&](Index particle, Index row, Block block, float*, float* dz) {
    read_rows(grad_output.data() + (particle * batch.rows + row) * units, units, block, dz);
    return 0.0;
  };
  batch.differentiate(loss, nullptr, grad.data());
}

void mlp_squared_error(const Matrix& weights, const Matrix& x, const Table& table, bool log_softmax,
                       const Matrix& target, const Array<float, 1>& losses,
                       const Array<float, 2>& grad, int threads) {
  Batch batch(weights, x, table, log_softmax, true, threads);
  const Index units = batch.net.outputs;
  require_shape(target, batch.rows, units);
  require_shape(losses, batch.n);
  require_shape(grad, batch.n, batch.d);
  const auto loss = [&](Index, Index row, Block block, float* z, float* dz) {
    return squared_error(target.data() + row * units, units, 1.0 / target.size(), block, z, dz);
  };
  batch.differentiate(loss, losses.data(), grad.data());
}

void mlp_cross_entropy(const Matrix& weights, const Matrix& x, const Table& table,
                       const Array<const std::int64_t, 1>& labels, const Array<float, 1>& losses,
                       const Array<float, 2>& grad, int threads) {
  Batch batch(weights, x, table, false, true, threads);
  require_shape(labels, batch.rows);
  require_shape(losses, batch.n);
  require_shape(grad, batch.n, batch.d);
  const auto loss = [&](Index, Index row, Block block, float* z, float* dz) {
    return cross_entropy(labels.data() + row, batch.net.outputs, 1.0 / batch.rows, block, z, dz);
  };
  batch.differentiate(loss, losses.data(), grad.data());
}

const Bindings bindings([](nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> released;
  const auto in = nb::arg();
  const auto out = nb::arg().noconvert();
  module.def("mlp_forward", mlp_forward, in, in, in, in, out, in, released);
  module.def("mlp_backward", mlp_backward, in, in, in, in, in, out, in, released);
  module.def("mlp_squared_error", mlp_squared_error, in, in, in, in, in, out, out, in, released);
  module.def("mlp_cross_entropy", mlp_cross_entropy, in, in, in, in, out, out, in, released);
});

}  // namespace
}  // namespace fastbdl
