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

  FASTBDL_INLINE Floats rbf_of(Floats distance) const { return exp2(distance * exponent); }
  // Correctly rounded steps: an estimate's bias would not average out of the Stein discrepancy.
  FASTBDL_INLINE Floats imq_of(Floats distance) const { return 1 / sqrt(1 + distance * precision); }
};

}  // namespace fastbdl
