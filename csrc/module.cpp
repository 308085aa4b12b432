// The Python module of one instruction set, and the processor's facts that choose between them.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "gemm.h"
#include "runtime.h"

namespace fastbdl {
namespace {

std::vector<void (*)(nb::module_&)>& binders() {
  static std::vector<void (*)(nb::module_&)> all;
  return all;
}

// Best first.
std::vector<std::string> supported_isas() {
  std::vector<std::string> isas;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back("avx512");
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) isas.push_back("avx2");
#endif
  isas.push_back("baseline");
  return isas;
}

// Runs independent multiply-adds in registers and returns how many operations that was. The
// benchmarks time it to find this instruction set's peak.
double burn_fma(Index steps, int threads) {
  constexpr int kChains = kTileRows * kTileVectors;
  parallel_for(threads, threads, [steps](Index) {
    volatile float opaque = 0.5f;
    const Floats half = splat(opaque);
    Floats chains[kChains];
    unroll<kChains>([&](auto c) FASTBDL_LAMBDA { chains[c] = splat(opaque); });
    for (Index step = 0; step < steps; ++step) {
      unroll<kChains>([&](auto c) FASTBDL_LAMBDA { chains[c] = chains[c] * half + half; });
    }
    unroll<kChains>([&](auto c) FASTBDL_LAMBDA { opaque = sum_lanes(chains[c]); });
  });
  return 2.0 * kLanes * kChains * steps * threads;
}

void bind_module(nb::module_& module) {
  module.def("supported_isas", supported_isas);
  module.def("burn_fma", burn_fma, nb::call_guard<nb::gil_scoped_release>());
#if defined(_OPENMP)
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
  for (const auto bind : binders()) bind(module);
}

}  // namespace

Bindings::Bindings(void (*bind)(nb::module_&)) { binders().push_back(bind); }

}  // namespace fastbdl

// The extra level expands FASTBDL_ISA before nanobind pastes it into a name.
#define FASTBDL_MODULE(name) NB_MODULE(name, module)
FASTBDL_MODULE(FASTBDL_ISA) { fastbdl::bind_module(module); }
