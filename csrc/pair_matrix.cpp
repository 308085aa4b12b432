// out[i][j] = D or exp(-D / (2 l^2)), for D = |x[i] - y[j]|^2.
#include "kernel.h"
#include "tiles.h"

namespace fastbdl {
namespace {

// Few tiles of many columns are split along the columns too, so that every thread has work. The
// number depends on the shape alone, as the result's bits depend on it.
Index column_splits(Index tiles, Index rows, Index others, Index columns) {
  const Index work = rows * others * columns;
  if (tiles >= 32 || columns < (tiles == 1 ? 256 : 512) || work < 1 << 18) return 1;
  const Index most = std::min({128 / tiles, columns / (4 * std::max(rows, others)), work >> 18});
  return round_up(std::clamp<Index>(columns / 1024, 1, std::max<Index>(most, 1)), 2);
}

// As copy_rows, with whole cache lines going straight to memory.
void stream_rows(Input from, Output to) {
  for (Index i = 0; i < from.rows; ++i) {
    const Input source = from.rows_in({i, 1});
    const Output row = to.rows_in({i, 1});
    const Index gap = -reinterpret_cast<std::uintptr_t>(row.data) % 64 / sizeof(float);
    const Index begin = std::min(gap, from.columns), end = begin + (from.columns - begin) / 16 * 16;
    for (Index j = begin; j < end; j += kLanes) stream(row.data + j, load(source.data + j));
    for (const Range rest : {Range{0, begin}, Range{end, from.columns - end}}) {
      copy_rows(source.columns_in(rest), row.columns_in(rest));
    }
  }
}

void pair_matrix(Array<const float, 2> x_array, std::optional<Array<const float, 2>> y_array,
                 std::optional<double> lengthscale, Array<float, 2> out_array, int threads) {
  const Input x = view(x_array), y = !y_array ? x : view(*y_array, y_array->shape(0), x.columns);
  const Output out = view(out_array, x.rows, y.rows);
  const nb::gil_scoped_release release;
  prefer_huge_pages(out.data, out_array.nbytes());
  threads = threads_for(double(x.rows) * std::max<Index>(y.rows, 8) * (x.columns + 8) / 2, threads);

  // With few columns the cost is in writing the result, which is fastest in long rows. Direct
  // differences give both of its halves the same bits.
  const bool by_rows = x.columns <= kShallow / 2 && y.rows > kBlock,
             symmetric = !y_array && !by_rows;
  // With columns too few to split, a small matrix gets small tiles for the threads to share.
  const Index longer = std::max(x.rows, y.rows);
  const Index side = x.columns >= 512 || longer > 4 * kBlock ? kBlock : longer > kBlock ? 128 : 64;
  const Partition x_blocks(x.rows, by_rows ? 32 : side), y_blocks(y.rows, by_rows ? 1024 : side);
  const Index tiles = symmetric ? upper_tiles(x_blocks) : x_blocks.count * y_blocks.count;
  const bool streamed = out.rows * out.columns >= 1 << 22;
  const auto write = streamed ? stream_rows : copy_rows;
  const auto ranges = [&](Index tile) {
    if (symmetric) return upper_tile(x_blocks, tile);
    return std::pair(x_blocks[tile / y_blocks.count], y_blocks[tile % y_blocks.count]);
  };
  const auto compute = [&](Index tile, Range columns, Output to) {
    const auto [rows, others] = ranges(tile);
    distance_tile(x.rows_in(rows).columns_in(columns), y.rows_in(others).columns_in(columns),
                  symmetric && rows == others, to);
  };
  const auto finish = [&](Index tile, Output values) {
    const auto [rows, others] = ranges(tile);
    const bool diagonal = symmetric && rows == others;
    values.rows = rows.size, values.columns = others.size;
    if (lengthscale) {
      const Kernel kernel(*lengthscale, false);
      for (Index i = 0; i < rows.size; ++i) {
        const Index skipped = diagonal ? i / kLanes * kLanes : 0;
        float* row = values[i] + skipped;
        for_groups(others.size - skipped, [&](Index j, Index, auto vectors) FASTBDL_LAMBDA {
          Floats distances[vectors()], k[vectors()];
          unroll<vectors>([&](auto v)
                              FASTBDL_LAMBDA { distances[v] = load(row + j + v * kLanes); });
          kernel.evaluate<false>(distances, k);
          unroll<vectors>([&](auto v) FASTBDL_LAMBDA { store(row + j + v * kLanes, k[v]); });
        });
      }
    }
    if (diagonal) mirror(values);
    write(values, out.rows_in(rows).columns_in(others));
    const Buffer strip(16, rows.size);
    for (Index j = 0; symmetric && !diagonal && j < others.size; j += 16) {
      const Range part{others.begin + j, std::min<Index>(16, others.size - j)};
      transpose_block(values.data + j, values.stride, rows.size, part.size, strip.data,
                      strip.stride);
      write(strip.rows_in({0, part.size}), out.rows_in(part).columns_in(rows));
    }
    if (streamed) finish_streaming();
  };

  const Index height = x_blocks[0].size, width = y_blocks[0].size;
  const Index wanted = column_splits(tiles, height, std::max<Index>(width, 8), x.columns);
  if (wanted == 1) {
    return parallel_for(tiles, threads, [&](Index tile) {
      const Buffer values(height, width);
      compute(tile, {0, x.columns}, values);
      finish(tile, values);
    });
  }
  const Partition splits(x.columns, ceil_div(x.columns, wanted));
  const Buffer shares(tiles * splits.count * height, width);
  const auto share = [&](Index task) { return shares.rows_in({task * height, height}); };
  parallel_for(tiles * splits.count, threads, [&](Index task) {
    compute(task / splits.count, splits[task % splits.count], share(task));
  });
  parallel_for(tiles, threads, [&](Index tile) {
    const auto [rows, others] = ranges(tile);
    const Output total = share(tile * splits.count);
    for (Index i = 0; i < rows.size; ++i) {
      const Index first = symmetric && rows == others ? i / kLanes * kLanes : 0;
      for (Index j = first; j < others.size; j += kLanes) {
        // Kahan's sum: equal shares would round alike.
        Floats sum{}, excess{};
        for (Index s = 0; s < splits.count; ++s) {
          const Floats term = load(total[s * height + i] + j) - excess, next = sum + term;
          excess = next - sum - term;
          sum = next;
        }
        store(total[i] + j, finite_or_nan(sum));
      }
    }
    finish(tile, total);
  });
}

const Bindings bindings([](nb::module_& module) {
  module.def("pair_matrix", pair_matrix, nb::arg(), nb::arg().none(), nb::arg().none(),
             nb::arg().noconvert(), nb::arg());
});

}  // namespace
}  // namespace fastbdl
