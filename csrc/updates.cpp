// The primitives of backends/reference/updates.py. Both are bound by memory, so each is one pass.
#include <nanobind/stl/pair.h>

#include <numbers>

#include "runtime.h"

namespace fastbdl {
namespace {

using Gamma = std::optional<std::pair<double, double>>;

// The values of one task. Fewer do not pay for waking a thread.
constexpr Index kTaskValues = 1 << 12;

// score = scale * score - precision * w. Returns |w|^2.
double add_prior(const float* w, float* score, Index size, float scale, float precision) {
  constexpr Index kSummed = 256 * kLanes;  // A float sum of this many terms keeps its digits.
  double norm = 0;
  for (Index begin = 0; begin < size; begin += kSummed) {
    Floats squares{};
    for (Index i = begin; i < std::min(size, begin + kSummed); i += kLanes) {
      const Floats weights = load(w + i, size - i);
      squares += weights * weights;
      store(score + i, scale * load(score + i, size - i) - precision * weights, size - i);
    }
    norm += sum_lanes(squares);
  }
  return norm;
}

void posterior_score(const Array<const float, 2>& x, const Array<float, 2>& grad,
                     const Array<float, 1>& losses, double weight, Index outputs, double precision,
                     const Gamma& noise, const Gamma& hierarchy, int threads) {
  const Index n = x.shape(0), d = x.shape(1), size = d - bool(noise) - bool(hierarchy);
  require(grad.shape(0) == x.shape(0) && grad.shape(1) == x.shape(1) &&
              losses.shape(0) == x.shape(0) && size > 0,
          "grad must be as x, with one loss a row");
  const Index group = ceil_div(kTaskValues, d);
  parallel_for(ceil_div(n, group), threads, [&](Index task) {
    for (Index i = task * group; i < std::min(n, (task + 1) * group); ++i) {
      const float* w = x.data() + i * d;
      float *score = grad.data() + i * d, &loss = losses.data()[i];
      double scale = weight;
      if (noise) {
        const double half = weight * outputs / 2, noise_precision = std::exp(double(w[size]));
        scale = half * noise_precision;
        score[size] = half + noise->first - (half * loss + noise->second) * noise_precision;
        loss = (loss * noise_precision - w[size] + std::log(2 * std::numbers::pi)) * outputs / 2;
      }
      const double weight_precision = hierarchy ? std::exp(double(w[d - 1])) : precision;
      const double norm = add_prior(w, score, size, -scale, weight_precision);
      if (hierarchy) {
        score[d - 1] =
            size / 2.0 + hierarchy->first - (norm / 2 + hierarchy->second) * weight_precision;
      }
    }
  });
}

void adam_ascent(const Array<const float, 2>& x, const Array<const float, 2>& direction,
                 const Array<float, 2>& mean, const Array<float, 2>& square, double beta1,
                 double beta2, float rate, float correction, const Array<float, 2>& out,
                 int threads) {
  const std::size_t size = x.size();
  require(direction.size() == size && mean.size() == size && square.size() == size &&
              out.size() == size,
          "Adam's arrays must be of one size");
  parallel_for(ceil_div(size, kTaskValues), threads, [&](Index task) {
    const float *from = x.data(), *along = direction.data();
    float *means = mean.data(), *squares = square.data(), *to = out.data();
    const Index end = std::min<Index>(size, (task + 1) * kTaskValues);
    for (Index i = task * kTaskValues; i < end; i += kLanes) {
      const Floats g = load(along + i, end - i), old = load(means + i, end - i);
      const Floats m = old + float(1 - beta1) * (g - old);
      const Floats v = float(beta2) * load(squares + i, end - i) + float(1 - beta2) * g * g;
      store(means + i, m, end - i);
      store(squares + i, v, end - i);
      store(to + i, load(from + i, end - i) + rate * m / (sqrt(v) * correction + 1e-8f), end - i);
    }
  });
}

const Bindings bindings([](nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> released;
  const auto in = nb::arg();
  const auto out = nb::arg().noconvert();
  const auto optional = nb::arg().none();
  module.def("posterior_score", posterior_score, in, out, out, in, in, in, optional, optional, in,
             released);
  module.def("adam_ascent", adam_ascent, in, in, out, out, in, in, in, in, out, in, released);
});

}  // namespace
}  // namespace fastbdl
