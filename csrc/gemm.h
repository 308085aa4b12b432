// The register-tiled product under every native kernel, for blocks that the caller keeps in cache.
#pragma once

#include "simd.h"

namespace fastbdl {

// 16 registers: 6 x 2 sums, 2 of B, 1 broadcast of A. 32 registers: 6 x 4 sums, 4 of B, 1 of A.
inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = kRegisters / 8;
inline constexpr int kTileColumns = kTileVectors * kLanes;

// A matrix that is read one value at a time, so any strides serve: swap them to transpose.
struct Strided {
  const float* data;
  Index row_stride, column_stride;

  FASTBDL_INLINE float operator()(Index i, Index j) const {
    return data[i * row_stride + j * column_stride];
  }
  FASTBDL_INLINE Strided from(Index i, Index j) const {
    return {data + i * row_stride + j * column_stride, row_stride, column_stride};
  }
  FASTBDL_INLINE Strided transposed() const { return {data, column_stride, row_stride}; }
};

// As Strided, with strides that become constant offsets and leave the address registers free.
template <Index RowStride, Index ColumnStride>
struct Fixed {
  static constexpr Index column_stride = ColumnStride;
  const float* data;

  FASTBDL_INLINE float operator()(Index i, Index j) const { return *from(i, j).data; }
  FASTBDL_INLINE Fixed from(Index i, Index j) const {
    return {data + i * RowStride + j * ColumnStride};
  }
};

struct Product {
  FASTBDL_INLINE Floats operator()(Floats sum, Floats a, Floats b) const { return sum + a * b; }
};

// sums[r][v] += sum over k < depth of a(r, k) * (vector v of b's row k), in the order of k.
template <int Rows, int Vectors, class Left, class Step = Product>
FASTBDL_INLINE void accumulate_tile(Floats (&sums)[Rows][Vectors], Index depth, Left a,
                                    const float* b, Index b_stride, Step step = {}) {
#pragma GCC unroll 2
  for (Index k = 0; k < depth; ++k, a.data += a.column_stride, b += b_stride) {
    Floats right[Vectors];
    unroll<Vectors>([&](auto v) FASTBDL_LAMBDA { right[v] = load(b + v * kLanes); });
    unroll<Rows>([&](auto r) FASTBDL_LAMBDA {
      const Floats left = splat(a(r, 0));
      unroll<Vectors>([&](auto v)
                          FASTBDL_LAMBDA { sums[r][v] = step(sums[r][v], left, right[v]); });
    });
  }
}

// One tile of such sums, from zero. Ends with epilogue(row + r, column + v * kLanes, sums[r][v]).
template <int Rows, int Vectors, class Epilogue, class Step = Product, class Left = Strided>
FASTBDL_INLINE void gemm_tile(Index row, Index column, Index depth, Left a, const float* b,
                              Index b_stride, Epilogue&& epilogue, Step step = {}) {
  Floats sums[Rows][Vectors] = {};
  accumulate_tile(sums, depth, a, b, b_stride, step);
  unroll<Rows>([&](auto r) FASTBDL_LAMBDA {
    unroll<Vectors>([&](auto v)
                        FASTBDL_LAMBDA { epilogue(row + r, column + v * kLanes, sums[r][v]); });
  });
}

// Covers `rows` with tiles, and calls body(first row, height) with each height as a constant.
template <class Body>
FASTBDL_INLINE void for_row_tiles(Index rows, Body&& body) {
  Index i = 0;
  while (i < rows) {
    const auto run = [&]<int Rows>() FASTBDL_LAMBDA {
      body(i, std::integral_constant<int, Rows>{});
      i += Rows;
    };
    // A tile of one or two rows waits on FMA latency, so a remainder of 8 runs as 4 + 4.
    const Index left = rows - i;
    if (left >= kTileRows && left != 8) {
      run.template operator()<kTileRows>();
    } else if (left >= 4) {
      run.template operator()<4>();
    } else if (left >= 2) {
      run.template operator()<2>();
    } else {
      run.template operator()<1>();
    }
  }
}

struct NoPrologue {
  FASTBDL_INLINE void operator()(Index, Index, int) const {}
};

// The (rows, columns) product of a (rows, depth) and b (depth, columns), handed one vector at a
// time to epilogue(row, column, vector). Rows of b must be readable up to a whole number of
// vectors. prologue(row, column, height) runs before each tile, in time to prefetch for it.
template <class Epilogue, class Step = Product, class Prologue = NoPrologue, class Left = Strided>
void gemm(Index rows, Index columns, Index depth, Left a, const float* b, Index b_stride,
          Epilogue epilogue, Step step = {}, Prologue prologue = {}) {
  for (Index j = 0; j < columns; j += kTileColumns) {
    with_constant<kTileVectors>(ceil_div(columns - j, kLanes), [&](auto vectors) FASTBDL_LAMBDA {
      for_row_tiles(rows, [&](Index i, auto height) FASTBDL_LAMBDA {
        prologue(i, j, height);
        gemm_tile<height, vectors>(i, j, depth, a.from(i, 0), b + j, b_stride, epilogue, step);
      });
    });
  }
}

// to[j][i] = from[i][j] for a (rows, columns) block. Rows of `to` are zero-padded to whole vectors.
inline void transpose_block(const float* from, Index from_stride, Index rows, Index columns,
                            float* to, Index to_stride) {
  for (Index i = 0; i < rows; i += kLanes) {
    for (Index j = 0; j < columns; j += kLanes) {
      Floats block[kLanes];
      if (i + kLanes <= rows && j + kLanes <= columns) {
        unroll<kLanes>([&](auto r)
                           FASTBDL_LAMBDA { block[r] = load(from + (i + r) * from_stride + j); });
        transpose(block);
        unroll<kLanes>([&](auto r)
                           FASTBDL_LAMBDA { store(to + (j + r) * to_stride + i, block[r]); });
        continue;
      }
      unroll<kLanes>([&](auto r) FASTBDL_LAMBDA {
        block[r] = i + r < rows ? load(from + (i + r) * from_stride + j, columns - j) : Floats{};
      });
      transpose(block);
      unroll<kLanes>([&](auto r) FASTBDL_LAMBDA {
        if (j + r < columns) store(to + (j + r) * to_stride + i, block[r]);
      });
    }
  }
}

}  // namespace fastbdl
