// How a solve ended. The numbers are those of Python's `Status`.
#pragma once

#include <cstdint>

namespace jaxreg {

enum class Status : std::uint8_t {
  kConverged,
  kMaxSteps,
  kDiverged,
  kStalled,
  kNoMinimizer,
  kInfeasible,
};

struct Ending {
  double value, residual;
  Status status;
  std::int64_t steps;
  double multiplier = 0;  // of a ball
};

}  // namespace jaxreg
