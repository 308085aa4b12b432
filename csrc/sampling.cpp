// out[k, i] = mean[i] + std[i] noise[k, i], and its transpose: out[i] = sum_k grad[k, i] noise[k,
// i].
#include "gemm.h"
#include "philox.h"
#include "runtime.h"

namespace fastbdl {
namespace {

// About 10 us of work, with its columns of mean and std in the first-level cache.
constexpr Index kTaskColumns = 3072, kTaskNormals = 4 * kTaskColumns;

void sample(Array<const float, 1> mean, Array<const float, 1> std, NoiseFields fields,
            Array<float, 2> out, int threads) {
  const Index draws = out.shape(0), d = out.shape(1);
  require(Index(mean.size()) == d && Index(std.size()) == d, "mean, std and out do not fit");
  if (out.size() == 0) return;
  const Noise noise(fields);
  const Index height = kTaskNormals / std::min(d, kTaskColumns), strips = ceil_div(d, kTaskColumns);
  prefer_huge_pages(out.data(), out.nbytes());
  parallel_for(ceil_div(draws, height) * strips, threads, [&](Index task) {
    const Index i = task % strips * kTaskColumns, first = task / strips * height;
    for (Index k = first; k < std::min(first + height, draws); ++k) {
      noise.sample(k, i, std::min(kTaskColumns, d - i), mean.data() + i, std.data() + i,
                   out.data() + k * d + i);
    }
  });
}

void noise_dot(Array<const float, 2> grad, NoiseFields fields, Array<float, 1> out, int threads) {
  const Index draws = grad.shape(0), d = grad.shape(1);
  require(Index(out.size()) == d, "grad and out do not fit");
  const Noise noise(fields);
  // Sums over blocks of draws are joined in float64, so that millions of draws lose no accuracy.
  constexpr Index kColumns = 768, kDraws = 256;
  parallel_for(ceil_div(d, kColumns), threads, [&](Index task) {
    const Index first = task * kColumns, count = std::min(kColumns, d - first);
    double totals[kColumns] = {};
    for (Index block = 0; block < draws; block += kDraws) {
      alignas(64) float sums[kColumns + kLanes] = {};
      for (Index k = block; k < std::min(block + kDraws, draws); ++k) {
        const float* row = grad.data() + k * d + first;
        noise.for_each(k, first, count, [&](Index i, Floats normals, Index lanes) FASTBDL_LAMBDA {
          store(sums + i, load(sums + i) + load(row + i, lanes) * normals);
        });
      }
      for (Index i = 0; i < count; ++i) totals[i] += sums[i];
    }
    std::copy_n(totals, count, out.data() + first);
  });
}

void sampled_product(Array<const float, 3> x, Array<const float, 2> mean, Array<const float, 2> std,
                     Array<const float, 2> bias, NoiseFields fields, Array<float, 3> out,
                     int threads) {
  if (out.size() == 0) return;
  const Index draws = out.shape(0), rows = out.shape(1), outputs = out.shape(2),
              inputs = x.shape(2);
  const Index x_stride = x.shape(0) == 1 ? 0 : rows * inputs;
  require(Index(x.size()) == (x_stride ? draws : 1) * rows * inputs && std.size() == mean.size() &&
              Index(mean.size()) == outputs * inputs && Index(bias.size()) == draws * outputs,
          "x, mean, std, bias and out do not fit");
  const Noise noise(fields);
  // A task draws a slab of weights that stays in L2, for rows enough to repay the drawing.
  constexpr Index kSlabValues = 48 << 10, kTaskRows = 2048, kBlockRows = 8 * kTileRows;
  const Index most = std::max<Index>(kSlabValues / (inputs + 1) / kTileColumns, 1) * kTileColumns;
  const Index slab = std::min(most, round_up(outputs, kTileColumns));
  const Index slabs = ceil_div(outputs, slab), parts = ceil_div(rows, kTaskRows);
  prefer_huge_pages(out.data(), out.nbytes());
  parallel_for(draws * slabs * parts, threads, [&](Index task) {
    const Index k = task / parts / slabs, first = task / parts % slabs * slab;
    const Index units = std::min(slab, outputs - first), begin = task % parts * kTaskRows;
    const Scratch<float> drawn(kTileColumns * inputs), panels(slab * inputs);
    for (Index j = 0; j < units; j += kTileColumns) {
      const Index count = std::min<Index>(kTileColumns, units - j), index = (first + j) * inputs;
      noise.sample(k, index, count * inputs, mean.data() + index, std.data() + index, drawn.data());
      transpose_block(drawn.data(), inputs, count, inputs, &panels[j * inputs], kTileColumns);
    }
    for (Index row = begin, end = std::min(rows, begin + kTaskRows); row < end; row += kBlockRows) {
      for (Index j = 0; j < units; j += kTileColumns) {
        const Index count = std::min<Index>(kTileColumns, units - j);
        const float* const offsets = bias.data() + k * outputs + first + j;
        float* const to = out.data() + (k * rows + row) * outputs + first + j;
        gemm(std::min(kBlockRows, end - row), count, inputs,
             Strided{x.data() + k * x_stride + row * inputs, inputs, 1}, &panels[j * inputs],
             kTileColumns, [=](Index i, Index column, Floats sum) FASTBDL_LAMBDA {
               const Index lanes = count - column;
               store(to + i * outputs + column, sum + load(offsets + column, lanes), lanes);
             });
      }
    }
  });
}

const Bindings bindings([](nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> release;
  module.def("sample", sample, nb::arg(), nb::arg(), nb::arg(), nb::arg().noconvert(), nb::arg(),
             release);
  const nb::arg in;
  module.def("sampled_product", sampled_product, in, in, in, in, in, nb::arg().noconvert(), in,
             release);
  module.def("noise_dot", noise_dot, nb::arg(), nb::arg(), nb::arg().noconvert(), nb::arg(),
             release);
});

}  // namespace
}  // namespace fastbdl
