// Elementary functions on vectors.
#pragma once

#include "simd.h"

namespace fastbdl {

// c0 + x (c1 + x (c2 + ...)).
template <class... Rest>
FASTBDL_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return polynomial(x, rest...) * x + first;
  }
}

// x = 2^x for x < 127.5, within 3 ulp. Exactly 1 at 0, NaN for NaN, and exactly 0 below -126.5
// while denormals are flushed.
// Several vectors go through each step together, which hides the latency of the long chain.
template <int N>
FASTBDL_INLINE void exp2(Floats (&x)[N]) {
  constexpr float kSeries[] = {1.0f,          0.693146978f,   0.240222421f,
                               0.0555073374f, 0.00967151281f, 0.00132647272f};
  Floats power[N], series[N];
  unroll<N>([&](auto i) FASTBDL_LAMBDA {
    x[i] = split_power(x[i], power[i]);
    series[i] = splat(kSeries[5]);
  });
  unroll<5>([&](auto step) FASTBDL_LAMBDA {
    unroll<N>([&](auto i) FASTBDL_LAMBDA { series[i] = series[i] * x[i] + kSeries[4 - step]; });
  });
  unroll<N>([&](auto i) FASTBDL_LAMBDA { x[i] = times_power(series[i], power[i]); });
}

FASTBDL_INLINE Floats exp2(Floats x) {
  Floats one[] = {x};
  exp2(one);
  return one[0];
}

inline constexpr float kLog2E = 1.44269504089f;

// e^x for x < 88, within (3 + |x|) ulp.
FASTBDL_INLINE Floats exp(Floats x) { return exp2(x * kLog2E); }

}  // namespace fastbdl
