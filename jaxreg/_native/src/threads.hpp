// Spare cores, for the few loops that are long enough to repay starting a thread.
#pragma once

#include <functional>
#include <future>

#include "vectors.hpp"

namespace jaxreg {

// How many of the `threads` a job of this many multiply-adds can use.
inline Index shares_of(double work, Index threads) {
  constexpr double kLeastWork = 4e6;  // about ten times what it costs to start a thread
  return Index(std::clamp(work / kLeastWork, 1.0, double(threads)));
}

// Calls visit(begin, end) on `shares` stretches of 0 to `count`, each in a thread. The caller's
// thread takes the first, and it alone hears poll().
inline void share_out(Index count, Index shares, const std::function<void(Index, Index)>& visit) {
  std::vector<std::future<void>> others;
  for (Index share = 1; share < shares; ++share) {
    others.push_back(std::async(std::launch::async, std::cref(visit), count * share / shares,
                                count * (share + 1) / shares));
  }
  visit(0, count / shares);
  for (auto& other : others) other.get();
}

}  // namespace jaxreg
