// Two Linear layers with nothing between them as one (see backends/native/folding.py). With each
// bias as a last column, and G the gradient in the folded layer:
//   [W b] = W2 [W1 b1] + [0 b2],    [dW1 db1] = W2^T G,    dW2 = G [W1 b1]^T,    db2 = db.
#include <nanobind/stl/vector.h>

#include "chain.h"
#include "gemm.h"

namespace fastbdl {
namespace {

using Matrix = Array<const float, 2>;
using Table = Array<const double, 2>;

// A (rows, columns) matrix whose rows are whole vectors.
struct Padded {
  const Index rows, columns, stride;
  const Scratch<float> values;

  Padded(Index rows, Index columns)
      : rows(rows), columns(columns), stride(round_up(columns, kLanes)), values(rows * stride) {}

  // [W b] of a layer.
  Padded(const Layer& layer, const float* flat) : Padded(layer.outputs, layer.inputs + 1) {
    for (Index i = 0; i < rows; ++i) {
      const float* const row = flat + layer.weight + i * layer.inputs;
      for (Index j = 0; j < stride; j += kLanes) {
        store(&values[i * stride + j], load(row + j, layer.inputs - j));
      }
      if (layer.bias >= 0) values[i * stride + layer.inputs] = flat[layer.bias + i];
    }
  }

  // The product of a (rows, right.rows) and `right`.
  Padded(Index rows, Strided left, const Padded& right) : Padded(rows, right.columns) {
    gemm(rows, columns, right.rows, left, right.values.data(), stride,
         [to = values.data(), stride = stride](Index i, Index j, Floats sum)
             FASTBDL_LAMBDA { store(to + i * stride + j, sum); });
  }

  // Writes a layer's W, and its b if there is a column for it.
  void write(const Layer& layer, float* flat) const {
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < layer.inputs; j += kLanes) {
        store(flat + layer.weight + i * layer.inputs + j, load(&values[i * stride + j]),
              layer.inputs - j);
      }
      if (layer.bias >= 0 && columns > layer.inputs) {
        flat[layer.bias + i] = values[i * stride + layer.inputs];
      }
    }
  }
};

void copy_layer(const Layer& from, const float* source, const Layer& to, float* flat) {
  std::copy_n(source + from.weight, from.inputs * from.outputs, flat + to.weight);
  if (from.bias >= 0) std::copy_n(source + from.bias, from.outputs, flat + to.bias);
}

// Calls body(particle, first, last, folded) for each folded layer, which stands for the layers
// from starts[i] to the one before starts[i + 1].
template <class Body>
void for_each_layer(const Matrix& weights, const Table& table, Index size,
                    const Table& folded_table, const std::vector<Index>& starts, int threads,
                    const Body& body) {
  const auto layers = read_layers(table, weights.shape(1)),
             folded = read_layers(folded_table, size);
  const Index count = folded.size();
  require(
      Index(starts.size()) == count + 1 && starts[0] == 0 && starts[count] == Index(layers.size()),
      "starts must span the chain");
  for (Index i = 0; i < count; ++i) {
    require(starts[i + 1] - starts[i] == 1 || starts[i + 1] - starts[i] == 2,
            "layers fold in pairs");
  }
  for (Index i = 0; i < count; ++i) {
    const Layer &first = layers[starts[i]], &last = layers[starts[i + 1] - 1];
    require(first.inputs == folded[i].inputs && last.outputs == folded[i].outputs &&
                (first.bias >= 0 || last.bias >= 0) == (folded[i].bias >= 0),
            "the folded chain does not fit");
  }
  parallel_for(weights.shape(0) * count, threads, [&](Index task) {
    const Index i = task % count;
    body(task / count, layers[starts[i]], layers[starts[i + 1] - 1], folded[i]);
  });
}

void fold(const Matrix& weights, const Table& table, const Table& folded_table,
          const std::vector<Index>& starts, const Array<float, 2>& out, int threads) {
  require(out.shape(0) == weights.shape(0), "out must have a row for each particle");
  const auto body = [&](Index particle, const Layer& first, const Layer& last, const Layer& both) {
    const float* const flat = weights.data() + particle * weights.shape(1);
    float* const to = out.data() + particle * out.shape(1);
    if (&first == &last) return copy_layer(first, flat, both, to);
    Padded(last.outputs, {flat + last.weight, last.inputs, 1}, {first, flat}).write(both, to);
    for (Index i = 0; last.bias >= 0 && i < last.outputs; ++i) {
      to[both.bias + i] += flat[last.bias + i];
    }
  };
  for_each_layer(weights, table, out.shape(1), folded_table, starts, threads, body);
}

// Leaves the columns of `grad` that no layer uses as they are.
void unfold(const Matrix& weights, const Table& table, const Table& folded_table,
            const std::vector<Index>& starts, const Matrix& folded_grad,
            const Array<float, 2>& grad, int threads) {
  require(folded_grad.shape(0) == weights.shape(0) && grad.shape(0) == weights.shape(0) &&
              grad.size() == weights.size(),
          "the gradients must have a row for each particle");
  const auto body = [&](Index particle, const Layer& first, const Layer& last, const Layer& both) {
    const float* const flat = weights.data() + particle * weights.shape(1);
    const float* const from = folded_grad.data() + particle * folded_grad.shape(1);
    float* const to = grad.data() + particle * grad.shape(1);
    if (&first == &last) return copy_layer(both, from, first, to);
    const Padded g(both, from), inner(first, flat), transposed(inner.columns, inner.rows);
    Padded(last.inputs, {flat + last.weight, 1, last.inputs}, g).write(first, to);
    transpose_block(inner.values.data(), inner.stride, inner.rows, inner.columns,
                    transposed.values.data(), transposed.stride);
    Padded(last.outputs, {g.values.data(), g.stride, 1}, transposed).write(last, to);
    if (last.bias >= 0) std::copy_n(from + both.bias, last.outputs, to + last.bias);
  };
  for_each_layer(weights, table, folded_grad.shape(1), folded_table, starts, threads, body);
}

const Bindings bindings([](nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> released;
  const auto in = nb::arg();
  const auto out = nb::arg().noconvert();
  module.def("fold", fold, in, in, in, in, out, in, released);
  module.def("unfold", unfold, in, in, in, in, in, out, in, released);
});

}  // namespace
}  // namespace fastbdl
