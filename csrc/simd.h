// Vector types and every operation that needs an intrinsic. No other file names an instruction set.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

// The builds that only test would take many minutes to compile with everything inlined.
#if defined(FASTBDL_WIDE) || defined(__SANITIZE_ADDRESS__)
#define FASTBDL_LAMBDA
#else
#define FASTBDL_LAMBDA __attribute__((always_inline))
#endif
#define FASTBDL_INLINE inline FASTBDL_LAMBDA

namespace fastbdl {

using Index = std::int64_t;

#if defined(__AVX512F__) || defined(FASTBDL_WIDE)
inline constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kLanes = 4, kRegisters = 32;
#else
inline constexpr int kLanes = 4, kRegisters = 16;
#endif

// Comparisons give an Ints mask of 0 or -1, and `mask ? a : b` selects by lane.
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Calls body(0), ..., body(N - 1) with compile-time indices, which keeps arrays in registers.
template <int N, class Body>
FASTBDL_INLINE void unroll(Body&& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) FASTBDL_LAMBDA {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, N>{});
}

// Calls body with `count`, which is in [1, Max], as a compile-time constant.
template <int Max, class Body>
FASTBDL_INLINE void with_constant(Index count, Body&& body) {
  if (Max == 1 || count >= Max) {
    body(std::integral_constant<int, Max>{});
  } else if constexpr (Max > 1) {
    with_constant<Max - 1>(count, body);
  }
}

FASTBDL_INLINE Floats splat(float value) { return value - Floats{}; }
FASTBDL_INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
FASTBDL_INLINE Floats abs(Floats v) { return Floats(Ints(v) & 0x7fffffff); }

// Both return b if either side is NaN: pass the value that may be NaN second.
#if defined(__AVX512F__)
FASTBDL_INLINE Floats min(Floats a, Floats b) { return _mm512_maskz_min_ps(0xffff, a, b); }
FASTBDL_INLINE Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
#elif defined(__AVX2__) && !defined(FASTBDL_WIDE)
FASTBDL_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
FASTBDL_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
#else
FASTBDL_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
FASTBDL_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
#endif

// a b + c. Where c is a product too, the compiler might fuse either, and differently in two loops
// that must give the same bits.
FASTBDL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && !defined(FASTBDL_WIDE)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  for (int i = 0; i < kLanes; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

FASTBDL_INLINE Ints lane_index() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return Ints{I...};
  }(std::make_integer_sequence<int, kLanes>{});
}

// Unlike memcpy, a store through this type tells the compiler that only floats have changed.
typedef float UnalignedFloats __attribute__((vector_size(4 * kLanes), aligned(4)));

FASTBDL_INLINE Floats load(const float* from) {
  return *reinterpret_cast<const UnalignedFloats*>(from);
}

FASTBDL_INLINE void store(float* to, Floats v) { *reinterpret_cast<UnalignedFloats*>(to) = v; }

// The first min(count, kLanes) values, then zeros. Touches no memory past them. count >= 0.
FASTBDL_INLINE Floats load(const float* from, Index count) {
  if (count >= kLanes) return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(__mmask16((1u << count) - 1), from);
#elif defined(__AVX2__) && !defined(FASTBDL_WIDE)
  return _mm256_maskload_ps(from, __m256i(lane_index() < int(count)));
#else
  float lanes[kLanes] = {};
  for (Index i = 0; i < count; ++i) lanes[i] = from[i];
  return load(lanes);
#endif
}

FASTBDL_INLINE void store(float* to, Floats v, Index count) {
  if (count >= kLanes) return store(to, v);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, __mmask16((1u << count) - 1), v);
#else
  // AVX2's masked store is microcoded on AMD, and slower than these pieces.
  float lanes[kLanes];
  store(lanes, v);
  int done = 0;
  for (int piece = kLanes / 2; piece > 0; piece /= 2) {
    if (count & piece) {
      std::memcpy(to + done, lanes + done, piece * sizeof(float));
      done += piece;
    }
  }
#endif
}

FASTBDL_INLINE Floats sqrt(Floats v) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, v);
#elif defined(__AVX2__) && !defined(FASTBDL_WIDE)
  return _mm256_sqrt_ps(v);
#else
  for (int i = 0; i < kLanes; ++i) v[i] = std::sqrt(v[i]);
  return v;
#endif
}

// Splits x < 127.5 into the nearest integer n, and the fraction x - n that it returns.
// times_power(v, power) is then v 2^n, which vanishes for n < -126.
FASTBDL_INLINE Floats split_power(Floats x, Floats& power) {
#if defined(__AVX512F__)
  const Floats fraction = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_NO_EXC);
  power = x - fraction;
  return fraction;
#else
  // Adding 1.5 * 2^23 rounds to an integer, which lands, with the exponent's bias, in the low bits.
  constexpr float kShift = 12582912.0f + 127.0f;
  x = max(splat(-127.0f), x);
  const Floats shifted = x + kShift;
  power = Floats(Words(shifted) << 23);
  return x - (shifted - kShift);
#endif
}

FASTBDL_INLINE Floats times_power(Floats v, Floats power) {
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(0xffff, v, power);
#else
  return v * power;
#endif
}

// Bit i is set where lane i of the mask is.
FASTBDL_INLINE unsigned lane_bits(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(mask));
#elif defined(__AVX2__) && !defined(FASTBDL_WIDE)
  return _mm256_movemask_ps(__m256(mask));
#else
  unsigned bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= (unsigned(mask[i]) >> 31) << i;
  return bits;
#endif
}

// Bit i is set where lane i is at most `limit`.
FASTBDL_INLINE unsigned lanes_up_to(Words v, std::uint32_t limit) {
#if defined(__AVX512F__)
  return _mm512_cmple_epu32_mask(__m512i(v), _mm512_set1_epi32(limit));
#else
  return lane_bits(v <= limit);
#endif
}

// Writes the lanes that `bits` marks to the front of `to`, and anything to the rest of a vector.
FASTBDL_INLINE void store_marked(float* to, Floats v, unsigned bits) {
#if defined(__AVX512F__)
  store(to, _mm512_maskz_compress_ps(__mmask16(bits), v));
#elif defined(__AVX2__) && !defined(FASTBDL_WIDE)
  // For each mask, the indices of its lanes, one a byte.
  static constexpr auto kOrders = [] {
    std::array<std::uint64_t, 256> orders{};
    for (unsigned mask = 0; mask < 256; ++mask) {
      for (int lane = 7; lane >= 0; --lane) {
        if (mask >> lane & 1) orders[mask] = orders[mask] << 8 | lane;
      }
    }
    return orders;
  }();
  store(to, _mm256_permutevar8x32_ps(v, _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kOrders[bits]))));
#else
  for (; bits; bits &= bits - 1) *to++ = v[__builtin_ctz(bits)];
#endif
}

using DoubleWords = std::uint64_t __attribute__((vector_size(4 * kLanes)));

// The 64-bit products of the low 32 bits of each 64-bit lane.
FASTBDL_INLINE DoubleWords multiply_low_words(DoubleWords a, DoubleWords b) {
#if defined(__AVX512F__)
  return DoubleWords(_mm512_maskz_mul_epu32(0xff, __m512i(a), __m512i(b)));
#elif defined(FASTBDL_WIDE) || !defined(__x86_64__)
  return (a & 0xffffffffu) * (b & 0xffffffffu);
#elif defined(__AVX2__)
  return DoubleWords(_mm256_mul_epu32(__m256i(a), __m256i(b)));
#else
  return DoubleWords(_mm_mul_epu32(__m128i(a), __m128i(b)));
#endif
}

// Views a and b as groups of Width lanes, and interleaves their even groups (Odd: their odd ones).
template <int Width, bool Odd>
FASTBDL_INLINE Floats interleave(Floats a, Floats b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) FASTBDL_LAMBDA {
    return __builtin_shufflevector(a, b, ((I & Width ? kLanes + I - Width : I) + Odd * Width)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

// Transposes a kLanes x kLanes block in registers.
template <int Width = kLanes / 2>
FASTBDL_INLINE void transpose(Floats (&rows)[kLanes]) {
  unroll<kLanes>([&](auto i) FASTBDL_LAMBDA {
    if constexpr (!(i & Width)) {
      const Floats a = rows[i], b = rows[i + Width];
      rows[i] = interleave<Width, false>(a, b);
      rows[i + Width] = interleave<Width, true>(a, b);
    }
  });
  if constexpr (Width > 1) transpose<Width / 2>(rows);
}

template <int Width = kLanes / 2>
FASTBDL_INLINE float sum_lanes(Floats v) {
  v += [&]<int... I>(std::integer_sequence<int, I...>) FASTBDL_LAMBDA {
    return __builtin_shufflevector(v, v, (I ^ Width)...);
  }(std::make_integer_sequence<int, kLanes>{});
  if constexpr (Width > 1) return sum_lanes<Width / 2>(v);
  return v[0];
}

// Lane i of the result is the sum of the lanes of from[i].
template <int Width = kLanes / 2>
FASTBDL_INLINE Floats sum_each(const Floats* from) {
  Floats halves[Width];
  unroll<Width>([&](auto i) FASTBDL_LAMBDA {
    const Floats a = from[i], b = from[i + Width];
    halves[i] = interleave<Width, false>(a, b) + interleave<Width, true>(a, b);
  });
  if constexpr (Width > 1) return sum_each<Width / 2>(halves);
  return halves[0];
}

// Writes an aligned vector to memory without reading its line first. Follow with finish_streaming.
FASTBDL_INLINE void stream(float* to, Floats v) {
#if defined(__AVX512F__)
  _mm512_stream_ps(to, v);
#elif defined(__AVX2__) && !defined(FASTBDL_WIDE)
  _mm256_stream_ps(to, v);
#else
  store(to, v);
#endif
}

FASTBDL_INLINE void finish_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

// Treats denormals as zero on this thread while it lives: they cost up to 100 cycles an operation.
class FlushDenormals {
 public:
#if defined(__x86_64__)
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  FlushDenormals() {}  // ARM cores take denormals at full speed.
#endif
};

}  // namespace fastbdl
