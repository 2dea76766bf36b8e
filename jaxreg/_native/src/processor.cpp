// Which builds of the core this processor can run.
#include <nanobind/nanobind.h>

NB_MODULE(_processor, module) {
  module.def("variants", [] {
    nanobind::list widest_first;
#if defined(__x86_64__) && !defined(_MSC_VER)
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      widest_first.append("avx512");
    }
    if (has_avx2) widest_first.append("avx2");
#endif
    widest_first.append("baseline");
    return widest_first;
  });
}
