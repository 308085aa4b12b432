// The RBF and IMQ kernels as functions of the squared distance D.
#pragma once

#include "vmath.h"

namespace fastbdl {

struct Kernel {
  bool imq;
  float precision;  // 1 / lengthscale^2
  float exponent;   // the RBF kernel is 2^(exponent D)

  Kernel(double lengthscale, bool imq)
      : imq(imq),
        precision(float(1 / (lengthscale * lengthscale))),
        exponent(float(-0.5 * M_LOG2E * precision)) {}

  template <bool Imq, int N>
  FASTBDL_INLINE void evaluate(const Floats (&distances)[N], Floats (&k)[N]) const {
    if constexpr (Imq) {
      // Correctly rounded steps: an estimate's bias would not average out of the Stein discrepancy.
      unroll<N>([&](auto v) FASTBDL_LAMBDA { k[v] = 1 / sqrt(1 + distances[v] * precision); });
    } else {
      unroll<N>([&](auto v) FASTBDL_LAMBDA { k[v] = distances[v] * exponent; });
      exp2(k);
    }
  }
};

}  // namespace fastbdl
