// An order of the rows in which those with the same dummy columns lie together. Most columns of a
// table of categories are then 0 in most panels, and products skip them there.
#pragma once

#include <functional>
#include <numeric>

#include "vectors.hpp"

namespace jaxreg {

// `is_set(i, j)` says whether an entry is not its column's centre. The order is empty if too few
// columns are mostly at their centres to repay it.
template <class Test>
Indices alike_rows_together(Index rows, Index features, Test is_set) {
  constexpr Index kSample = 256, kMostKeys = 64;
  std::vector<std::pair<Index, Index>> dummies;  // each one's count in the sample, and its column
  for (Index j = 0; j < features; ++j) {
    Index count = 0;
    for (Index k = 0; k < kSample; ++k) count += is_set(k * rows / kSample, j);
    if (2 * count <= kSample) dummies.emplace_back(count, j);
  }
  if (4 * std::ssize(dummies) < features) return {};
  std::ranges::sort(dummies, std::greater());
  dummies.resize(std::min(std::ssize(dummies), std::ptrdiff_t(kMostKeys)));

  std::vector<std::uint64_t> keys(rows, 0);
  for (Index i = 0; i < rows; ++i) {
    for (const auto& [count, j] : dummies) keys[i] = 2 * keys[i] + is_set(i, j);
  }
  // A radix sort, which is several times quicker here than one by comparisons.
  Indices order(rows), sorted(rows);
  for (Index i = 0; i < rows; ++i) order[i] = i;
  for (size_t shift = 0; shift < dummies.size(); shift += 8) {
    std::array<Index, 257> next{};
    for (const std::uint64_t key : keys) ++next[(key >> shift & 255) + 1];
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (const Index i : order) sorted[next[keys[i] >> shift & 255]++] = i;
    std::swap(order, sorted);
  }
  return order;
}

}  // namespace jaxreg
