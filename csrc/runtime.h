// What every kernel shares at run time: arrays from Python, threads, Ctrl-C and scratch memory.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <cstddef>

#include "simd.h"

namespace fastbdl {

namespace nb = nanobind;

// A contiguous CPU array. Give T as const for an input, and bind an output with .noconvert():
// writes to a converted copy would be lost.
template <class T, int Dims>
using Array = nb::ndarray<T, nb::ndim<Dims>, nb::c_contig, nb::device::cpu>;

// A kernel's file adds its functions to the module by defining one static Bindings.
struct Bindings {
  explicit Bindings(void (*bind)(nb::module_&));
};

// Raises ValueError. Python checks the user's input; this guards memory against our own mistakes.
inline void require(bool condition, const char* message) {
  if (!condition) throw nb::value_error(message);
}

void run_tasks(Index tasks, int threads, void (*run)(const void*, Index), const void* body);

// Runs body(0), ..., body(tasks - 1) on up to `threads` threads, with denormals flushed. Call it
// with the GIL released. Any thread may get any task, so a result that is to repeat bit for bit
// must depend on the task alone. Ctrl-C is noticed between tasks: keep each under about 0.1 s.
template <class Body>
void parallel_for(Index tasks, int threads, const Body& body) {
  run_tasks(
      tasks, threads, [](const void* f, Index task) { (*static_cast<const Body*>(f))(task); },
      &body);
}

struct Allocation {
  void* data;
  std::size_t bytes;
};
Allocation take_scratch(std::size_t bytes);
void return_scratch(Allocation allocation) noexcept;

// Uninitialised, 64-byte aligned memory. Each thread keeps a bounded pool of it, because the page
// faults of fresh memory can cost more than a kernel's arithmetic.
template <class T>
class Scratch {
 public:
  explicit Scratch(Index count) : allocation_(take_scratch(count * sizeof(T))) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { return_scratch(allocation_); }

  T* data() const { return static_cast<T*>(allocation_.data); }
  T& operator[](Index i) const { return data()[i]; }

 private:
  Allocation allocation_;
};

// Asks for huge pages under a large output that has not been written yet.
void prefer_huge_pages(void* data, std::size_t bytes);

}  // namespace fastbdl
