#include "runtime.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <new>
#include <thread>
#include <vector>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace fastbdl {
namespace {

constexpr std::align_val_t kAlignment{64};
constexpr std::uintptr_t kHugePage = 2 << 20;
#if defined(__SANITIZE_ADDRESS__)
constexpr std::size_t kPoolBytes = 0;  // A reused block would hide an overrun.
#else
constexpr std::size_t kPoolBytes = 16 << 20;
#endif
constexpr std::size_t kPoolBlocks = 32;

// Oldest first.
struct Pool {
  std::vector<Allocation> blocks;
  std::size_t bytes = 0;

  Pool() { blocks.reserve(kPoolBlocks + 1); }
  ~Pool() {
    while (!blocks.empty()) free_oldest();
  }
  Allocation take(std::size_t i) {
    const Allocation block = blocks[i];
    blocks.erase(blocks.begin() + i);
    bytes -= block.bytes;
    return block;
  }
  void free_oldest() { operator delete(take(0).data, kAlignment); }
};
thread_local Pool pool;

// Runs Python's signal handlers, at most ten times a second since that takes the GIL.
void check_signals() {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point last = Clock::now();
  if (Clock::now() - last < std::chrono::milliseconds(100)) return;
  nb::gil_scoped_acquire gil;
  last = Clock::now();
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace

void run_tasks(Index tasks, int threads, void (*run)(const void*, Index), const void* body) {
  const auto caller = std::this_thread::get_id();
  // Each thread starts on its own run of tasks, and then helps with the others'. Kernels that cut
  // their data alike thus find it in the same core's cache, and threads fault in different pages.
  struct alignas(64) Cursor {
    std::atomic<Index> next;
  };
  const int team = tasks > 1 ? std::max(threads, 1) : 1;
  const auto start_of = [&](int member) { return ceil_div(tasks * member, team); };
  const Scratch<Cursor> cursors(team);
  for (int member = 0; member < team; ++member) new (&cursors[member]) Cursor{start_of(member)};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  const auto work = [&](int member) {
    try {
      const bool is_caller = std::this_thread::get_id() == caller;
      for (int turn = 0; turn < team; ++turn) {
        const int owner = (member + turn) % team;
        const Index end = start_of(owner + 1);
        for (Index task; !failed && (task = cursors[owner].next++) < end;) {
          if (is_caller) check_signals();
          const FlushDenormals flush;
          run(body, task);
        }
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  if (team == 1) {
    work(0);
  } else {
    // The whole team even for fewer tasks: libgomp ends and restarts threads when its size changes.
#pragma omp parallel num_threads(team)
#pragma omp for schedule(static, 1) nowait
    for (int member = 0; member < team; ++member) work(member);
  }
  if (failure) std::rethrow_exception(failure);
}

Allocation take_scratch(std::size_t bytes) {
  for (std::size_t i = pool.blocks.size(); i-- > 0;) {
    if (pool.blocks[i].bytes >= bytes && pool.blocks[i].bytes / 2 <= bytes) return pool.take(i);
  }
  void* data = operator new(bytes, kAlignment);
  prefer_huge_pages(data, bytes);
  return {data, bytes};
}

void return_scratch(Allocation allocation) noexcept {
  if (allocation.bytes >= kPoolBytes) return operator delete(allocation.data, kAlignment);
  pool.blocks.push_back(allocation);
  pool.bytes += allocation.bytes;
  while (pool.bytes > kPoolBytes || pool.blocks.size() > kPoolBlocks) pool.free_oldest();
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#if defined(__linux__)
  if (bytes < 2 * kHugePage) return;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const auto begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const auto end = (address + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace fastbdl
