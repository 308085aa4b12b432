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

// 2^x for x < 127.5, within 3 ulp. Exactly 1 at 0, exactly 0 below -126.5, NaN for NaN.
FASTBDL_INLINE Floats exp2(Floats x) {
  x = max(splat(-127.0f), x);
  // Adding 1.5 * 2^23 rounds to an integer, which lands, with the exponent's bias, in the low bits.
  const float shift = 12582912.0f + 127.0f;
  const Floats shifted = x + shift;
  const Floats fraction = x - (shifted - shift);
  return polynomial(fraction, 1.0f, 0.693146978f, 0.240222421f, 0.0555073374f, 0.00967151281f,
                    0.00132647272f) *
         Floats(Words(shifted) << 23);
}

inline constexpr float kLog2E = 1.44269504089f;

// e^x for x < 88, within (3 + |x|) ulp.
FASTBDL_INLINE Floats exp(Floats x) { return exp2(x * kLog2E); }

}  // namespace fastbdl
