// The exact median of the distances between different particles, without storing them.
//
// Non-negative floats sort as their bits do. A sample of pairs brackets the median, and one pass
// over all pairs counts those below the bracket and keeps those inside: as values if they are few,
// else as a histogram of their bits. A wrong bracket or a coarse histogram costs further passes.
#include <bit>
#include <limits>
#include <mutex>
#include <vector>

#include "tiles.h"

namespace fastbdl {
namespace {

using Key = std::int32_t;
constexpr Key kLargest = 0x7f7fffff;
constexpr Index kAllKept = 8192;  // pairs too few to be worth a sample
constexpr Index kMostKept = 1 << 20, kMostBins = 1 << 19;
constexpr int kDirectColumns = 3;  // up to here, storing a tile costs as much as computing it
constexpr float kInfinity = std::numeric_limits<float>::infinity();

Index sum_lanes(Ints counts) { return Index(fastbdl::sum_lanes(to_floats(counts))); }

// How many of at most 2^24 values have a key up to `key`. They are padded with infinities.
Index count_up_to(const float* values, Index count, Key key) {
  Ints above[4] = {};
  const Index padded = round_up(count, 4 * kLanes);
  for (Index i = 0; i < padded; i += 4 * kLanes) {
    unroll<4>([&](auto v)
                  FASTBDL_LAMBDA { above[v] -= Ints(load(values + i + v * kLanes)) > key; });
  }
  return padded - sum_lanes(above[0] + above[1] + above[2] + above[3]);
}

// Appends the lanes that are marked, and returns the new end.
FASTBDL_INLINE float* append(float* end, Floats values, unsigned marks) {
  store_marked(end, values, marks);
  return end + __builtin_popcount(marks);
}

FASTBDL_INLINE unsigned within(Floats values, Key low, Key high) {
  return lanes_up_to(Words(values) - std::uint32_t(low), std::uint32_t(high - low));
}

// The key of this rank among the values, known to be in [low, high], by bisection: at a fraction of
// a cycle for each value and step, that is several times faster than a quickselect.
Key select(const float* values, Index count, Index rank, Key low, Key high) {
  Index up_to_high = count, below_low = 0;
  while (low < high) {
    const Key middle = low + (high - low) / 2;
    const Index up_to_middle = count_up_to(values, count, middle);
    if (up_to_middle > rank) {
      high = middle, up_to_high = up_to_middle;
    } else {
      low = middle + 1, below_low = up_to_middle;
    }
    if (const Index left = up_to_high - below_low;
        below_low > 0 && count > 256 && left < count / 6) {
      const Scratch<float> rest(left + 4 * kLanes);
      float* end = rest.data();
      for (Index i = 0; i < count; i += kLanes) {
        end = append(end, load(values + i), within(load(values + i), low, high));
      }
      std::fill_n(end, 4 * kLanes, kInfinity);
      return select(rest.data(), end - rest.data(), rank - below_low, low, high);
    }
  }
  return low;
}

// One pass over all pairs. `low` is positive, so zeros always count as below.
struct Census {
  Key low, high;
  Index room;  // values that `kept` holds; 0 asks for the histogram
  int shift = 0;
  Index below = 0, inside = 0;
  bool nan = false;
  Scratch<float> kept;
  std::vector<Index> bins;
  std::mutex mutex;

  Census(const Distances& distances, Key low, Key high, Index room, int threads)
      : low(low), high(high), room(room), kept(room + 4 * kLanes) {
    if (room == 0) {
      while ((high - low) >> shift >= kMostBins) ++shift;
      bins.resize(((high - low) >> shift) + 1);
    }
    const Input x = distances.x;
    const bool direct = !distances.stored.data && x.columns <= kDirectColumns;
    const Partition blocks(x.rows, x.columns < 32 && !direct ? kBlock / 2 : kBlock);
    parallel_for(upper_tiles(blocks), threads, [&](Index index) {
      const auto [rows, columns] = upper_tile(blocks, index);
      if (direct) {
        // Before version 16, Clang's lambdas cannot capture a structured binding.
        const Input left = x.rows_in(rows), right = x.rows_in(columns);
        const bool diagonal = rows == columns;
        return with_constant<kDirectColumns>(x.columns,
                                             [&](auto d) { add_direct<d>(left, right, diagonal); });
      }
      const Buffer spare(rows.size, columns.size);
      const Input tile = distances.tile(rows, columns, spare);
      add(rows.size, columns.size, rows == columns, [tile](Index i) {
        return [row = tile[i]](Index j, Index count)
                   FASTBDL_LAMBDA { return load(row + j, count); };
      });
    });
    if (inside <= room) std::fill_n(&kept[inside], 4 * kLanes, kInfinity);
  }

  template <int D>
  void add_direct(Input x, Input others, bool upper) {
    alignas(64) float y[D][kStride];
    transpose_rows(others, {y[0], D, others.rows, kStride});
    add(x.rows, others.rows, upper, [&](Index i) FASTBDL_LAMBDA {
      std::array<Floats, D> own;
      for (int k = 0; k < D; ++k) own[k] = splat(x[i][k]);
      return [own, &y](Index j, Index count) FASTBDL_LAMBDA {
        Floats squared{};
        unroll<D>([&](auto k) FASTBDL_LAMBDA {
          const Floats difference = own[k] - load(y[k] + j, count);
          squared = multiply_add(difference, difference, squared);
        });
        return finite_or_nan(squared);
      };
    });
  }

  // row_of(i)(j, count) gives a tile's distances from (i, j) on.
  template <class Rows>
  void add(Index rows, Index columns, bool upper, Rows row_of) {
    const Scratch<float> found(rows * columns + kLanes);
    float* end = found.data();
    Ints below_counts{};
    Words largest{};
    for (Index i = 0; i < rows; ++i) {
      const Index skipped = upper ? i + 1 : 0;
      const auto step = [&, row = row_of(i), low = low, high = high](Index j, Index count,
                                                                     auto vectors) FASTBDL_LAMBDA {
        Floats values[vectors()];
        unroll<vectors>([&](auto v) FASTBDL_LAMBDA {
          values[v] = abs(row(skipped + j + v * kLanes, count));  // NaN and 0 may have a sign.
          if (count < kLanes) values[v] = lane_index() < int(count) ? values[v] : kInfinity;
          const Words keys = Words(values[v]);
          below_counts = Ints(keys) < low ? below_counts + 1 : below_counts;
          largest = keys > largest ? keys : largest;
        });
        unroll<vectors>([&](auto v) FASTBDL_LAMBDA {
          end = append(end, values[v], within(values[v], low, high));
        });
      };
      for_groups(columns - skipped, step);
    }
    const Index count = end - found.data();
    const std::lock_guard lock(mutex);
    below += sum_lanes(below_counts);
    nan |= lane_bits(largest > std::bit_cast<std::uint32_t>(kInfinity)) != 0;
    if (room == 0) {
      for (Index i = 0; i < count; ++i) ++bins[(std::bit_cast<Key>(found[i]) - low) >> shift];
    } else if (inside + count <= room) {
      std::copy_n(found.data(), count, &kept[inside]);
    }
    inside += count;
  }
};

class Selector {
 public:
  Selector(const Distances& distances, int threads)
      : pairs(distances.x.rows * (distances.x.rows - 1) / 2),
        distances_(distances),
        threads_(threads) {
    if (pairs <= kAllKept) {
      take_census(1, kLargest, pairs);
      return;
    }
    // This size balances the cost of the sample against that of the values inside its bracket.
    const Index size = std::min(Index(std::pow(pairs / 4.0, 2.0 / 3)), kMostKept);
    const Scratch<float> values(size + 4 * kLanes);
    sample(values.data(), size);
    // Four standard deviations of the median's rank, and some ulps for the sample's own rounding.
    const Index margin = Index(2 * std::sqrt(size));
    const Key low = std::max(select(values.data(), size, size / 2 - margin, 0, kLargest) - 64, 1);
    const Key high =
        std::min(select(values.data(), size, size / 2 + margin, low - 1, kLargest) + 64, kLargest);
    const Index hits =
        count_up_to(values.data(), size, high) - count_up_to(values.data(), size, low - 1);
    const Index room = Index(2.0 * hits / size * pairs);
    take_census(low, high, room <= 2 * kMostKept ? room : 0);
  }

  const Census& census() const { return *census_; }

  // The squared distance of this rank.
  float at(Index rank) {
    for (;;) {
      const Census& last = *census_;
      Index place = rank - last.below;
      if (place < 0) {
        if (last.low == 1) return 0;
        take_census(1, last.low - 1, 0);
      } else if (place >= last.inside) {
        require(last.high < kLargest, "the particles changed while their median was being taken");
        take_census(last.high + 1, kLargest, 0);
      } else if (last.inside <= last.room) {
        return std::bit_cast<float>(
            select(last.kept.data(), last.inside, place, last.low, last.high));
      } else if (last.room > 0) {
        take_census(last.low, last.high, 0);
      } else {
        Index bin = 0;
        while (place >= last.bins[bin]) place -= last.bins[bin++];
        const Index low = last.low + (bin << last.shift);
        if (last.shift == 0) return std::bit_cast<float>(Key(low));
        take_census(Key(low), Key(std::min<Index>(low + (1 << last.shift) - 1, last.high)), 0);
      }
    }
  }

  const Index pairs;

 private:
  void take_census(Key low, Key high, Index room) {
    census_.emplace(distances_, low, high, room, threads_);
  }

  // Pairs that a fixed pseudo-random sequence picks.
  void sample(float* values, Index size) const {
    const Input x = distances_.x, stored = distances_.stored;
    const Partition parts(size, 1024);
    parallel_for(parts.count, threads_, [&](Index part) {
      std::uint64_t state = (part + 1) * 0x9e3779b97f4a7c15u;
      const auto below = [&](Index limit) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        return Index((state >> 32) * limit >> 32);
      };
      for (Index s = parts[part].begin, end = s + parts[part].size; s < end; ++s) {
        const Index i = below(x.rows), other = below(x.rows - 1), j = other + (other >= i);
        values[s] = std::abs(stored.data ? stored[i][j] : distance(x[i], x[j], x.columns));
      }
    });
    std::fill_n(values + size, 4 * kLanes, kInfinity);
  }

  const Distances& distances_;
  const int threads_;
  std::optional<Census> census_;
};

double median_distance(Array<const float, 2> x_array, std::optional<Array<const float, 2>> stored,
                       int threads) {
  const Distances distances(view(x_array), stored);
  const Input x = distances.x;
  require(x.rows >= 2, "a median needs two particles");
  const nb::gil_scoped_release release;
  Selector selector(distances,
                    threads_for(0.5 * x.rows * x.rows * (stored ? 16 : 16 + x.columns), threads));
  if (selector.census().nan) return std::numeric_limits<double>::quiet_NaN();
  const Index pairs = selector.pairs;
  double upper = selector.at(pairs / 2);
  const Index zeros = upper == 0 ? selector.census().below : 0, count = pairs - zeros;
  if (count == 0) return 0;
  if (zeros > 0) upper = selector.at(zeros + count / 2);
  const double lower = count % 2 ? upper : selector.at(zeros + count / 2 - 1);
  return (std::sqrt(lower) + std::sqrt(upper)) / 2;
}

const Bindings bindings([](nb::module_& module) {
  module.def("median_distance", median_distance, nb::arg(), nb::arg().none(), nb::arg());
});

}  // namespace
}  // namespace fastbdl
