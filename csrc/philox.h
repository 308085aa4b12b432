// Standard normals from Philox4x32-10, in the layout that backends/reference/sampling.py defines.
#pragma once

#include <nanobind/stl/array.h>

#include "vmath.h"

namespace fastbdl {

// The fields of backends/noise.py's Noise: seed, stream, first draw, first index.
using NoiseFields = std::array<std::uint64_t, 4>;

class Noise {
 public:
  explicit Noise(const NoiseFields& fields)
      : stream_(fields[1]), first_draw_(fields[2]), first_index_(fields[3]) {
    for (std::uint32_t round = 0; round < kRounds; ++round) {
      keys_[round][0] = DoubleWords{} + (std::uint32_t(fields[0]) + round * 0x9E3779B9u);
      keys_[round][1] = DoubleWords{} + (std::uint32_t(fields[0] >> 32) + round * 0xBB67AE85u);
    }
  }

  // Calls emit(i, normals, lanes) for consecutive vectors that cover i = 0, ..., count - 1 of the
  // given draw from the given index on. Only the first `lanes` values of each are in that range;
  // i is a multiple of kLanes. The arrays that emit `reads` at i are fetched while it waits.
  template <class Emit>
  FASTBDL_INLINE void for_each(Index draw, Index index, Index count, Emit&& emit,
                               std::array<const float*, 2> reads = {}) const {
    alignas(64) float normals[kChunk + kBatch];
    const std::uint64_t first = first_index_ + index;
    const Index skip = first % 4;
    for (Index done = 0; done < count;) {
      const Index length = std::min(count - done, kChunk);
      generate(first_draw_ + draw, (first + done) / 4, skip + length, normals, reads, done);
      Index i = 0;
      for (; i + kLanes <= length; i += kLanes) emit(done + i, load(normals + skip + i), kLanes);
      if (i < length) emit(done + i, load(normals + skip + i, length - i), length - i);
      done += length;
    }
  }

  // to[i] = mean[i] + std[i] * (the normal at index + i), for i < count.
  void sample(Index draw, Index index, Index count, const float* mean, const float* std,
              float* to) const {
    for_each(draw, index, count,
             [=](Index i, Floats normals, Index lanes) FASTBDL_LAMBDA {
               store(to + i, load(mean + i, lanes) + load(std + i, lanes) * normals, lanes);
             },
             {mean, std});
  }

 private:
  static constexpr int kRounds = 10;
  // Each counter takes a 64-bit lane, where the widening multiply wants it, so one set of vectors
  // yields 2 kLanes normals. Several sets at once hide the multiply's latency.
  static constexpr int kSets = 3, kBatch = 2 * kLanes * kSets;
  static constexpr Index kChunk = 768;

  // Lane I of the result is lane pick(I) of a followed by b.
  template <class Pick, class Vector>
  static FASTBDL_INLINE Vector shuffle(Vector a, Vector b) {
    return [&]<int... I>(std::integer_sequence<int, I...>) FASTBDL_LAMBDA {
      return __builtin_shufflevector(a, b, Pick{}(I)...);
    }(std::make_integer_sequence<int, kLanes>{});
  }

  // Both shuffles stay within groups of four lanes, which is cheap. The first pairs each counter's
  // low words from a and b; the second zips half of each group.
  using LowWords = decltype([](int i) { return (i & ~1) + (i & 1) * kLanes; });
  template <int Odd>
  struct Zip {
    constexpr int operator()(int i) const {
      return (i & ~3) + Odd * 2 + (i & 2) / 2 + (i & 1) * kLanes;
    }
  };

  // Writes `count` normals from the start of a block on, and may fill up the last batch.
  __attribute__((noinline)) void generate(std::uint64_t draw, std::uint64_t block, Index count,
                                          float* __restrict to, std::array<const float*, 2> reads,
                                          Index offset) const {
    // The order of counters that the shuffles turn into consecutive normals.
    DoubleWords blocks;
    for (int i = 0; i < kLanes / 2; ++i) blocks[i] = block + i / 2 + i % 2 * (kLanes / 4);
    for (Index i = 0; i < count; i += kBatch) {
      for (int line = 0; reads[0] && line < kBatch; line += 16) {
        for (const float* array : reads) __builtin_prefetch(array + offset + i + line);
      }
      DoubleWords c[kSets][4];
      unroll<kSets>([&](auto s) FASTBDL_LAMBDA {
        c[s][0] = blocks, c[s][1] = DoubleWords{} + draw;
        c[s][2] = DoubleWords{} + (draw >> 32), c[s][3] = DoubleWords{} + stream_;
        blocks += kLanes / 2;
      });
      // High words of the lanes hold leftovers, which the multiply and the last shuffle ignore.
      unroll<kRounds>([&](auto round) FASTBDL_LAMBDA {
        unroll<kSets>([&](auto s) FASTBDL_LAMBDA {
          const DoubleWords p = multiply_low_words(c[s][0], DoubleWords{} + 0xD2511F53u);
          const DoubleWords q = multiply_low_words(c[s][2], DoubleWords{} + 0xCD9E8D57u);
          c[s][0] = (q >> 32) ^ (c[s][1] ^ keys_[round][0]), c[s][1] = q;
          c[s][2] = (p >> 32) ^ (c[s][3] ^ keys_[round][1]), c[s][3] = p;
        });
      });
      unroll<kSets>([&](auto s) FASTBDL_LAMBDA {
        store(to + i + 2 * s * kLanes, shuffle<LowWords>(Floats(c[s][0]), Floats(c[s][2])));
        store(to + i + (2 * s + 1) * kLanes, shuffle<LowWords>(Floats(c[s][1]), Floats(c[s][3])));
      });
    }
    box_muller(to, count);
  }

  // Turns pairs of vectors of words into normals, in place. Short loops let the processor overlap
  // many iterations of these long chains of dependent operations.
  static FASTBDL_INLINE void box_muller(float* values, Index count) {
    for (float* at = values; at < values + count; at += 2 * kLanes) {
      const Ints a = Ints(load(at)), b = Ints(load(at + kLanes));
      const Floats scaled = to_floats(a & 0x7fffffff) + (to_floats(b & 255) * 0x1p-8f + 0x1p-9f);
      // u = scaled / 2^31 = 2^exponent (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
      constexpr int kRootHalf = 0x3f3504f3;
      const Ints bits = Ints(scaled) - (kRootHalf + (31 << 23));
      const Floats exponent = to_floats(bits >> 23),
                   f = Floats((bits & 0x7fffff) + kRootHalf) - 1.0f;
      const Floats square =
          f * polynomial(f, -1.99999989f, 1.0000073f, -0.666701178f, 0.49939818f, -0.398003322f,
                         0.345016628f, -0.324451516f, 0.202137682f) -
          exponent * 1.38629436f;
      // The radius's sign travels in the sign bit of its square.
      store(at, Floats((Ints(square) & 0x7fffffff) | (a & INT32_MIN)));
    }
    for (float* at = values; at < values + count; at += 2 * kLanes) {
      const Floats square = load(at), t = to_floats(Ints(load(at + kLanes)) >> 8) * 0x1p-24f;
      const Floats radius = Floats(Ints(sqrt(abs(square))) | (Ints(square) & INT32_MIN));
      const Floats cosine =
          polynomial(t * t, 0.999999953f, -4.93479286f, 4.05841191f, -1.33188016f, 0.219696798f);
      const Floats sine = t * polynomial(t * t, 3.14159264f, -5.16770968f, 2.55006973f,
                                         -0.598242126f, 0.0775603869f);
      const Floats x = radius * cosine, y = radius * sine;
      const Floats low = shuffle<Zip<0>>(x, y), high = shuffle<Zip<1>>(x, y);
      store(at, low), store(at + kLanes, high);
    }
  }

  DoubleWords keys_[kRounds][2];
  std::uint64_t stream_, first_draw_, first_index_;
};

}  // namespace fastbdl
