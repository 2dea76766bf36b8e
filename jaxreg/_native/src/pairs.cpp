// Sequential minimal optimization on a working set. The twin of _kernels/pairs.py.
//
// A step raises a[i] and lowers a[j] by min((gradient[i] − gradient[j]) / (Hii + Hjj − 2·Hij),
// their room). The pair is chosen by its gain, as in Fan, Chen and Lin (2005).
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "vectors.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace {

template <class T, int axes = 1>
using Array = nb::ndarray<T, nb::ndim<axes>, nb::c_contig, nb::device::cpu>;

constexpr size_t kLanes = jaxreg::kWidth;
using Lanes = double __attribute__((vector_size(8 * kLanes)));
using Slots = int64_t __attribute__((vector_size(8 * kLanes)));

// Numbers that are read one at a time or a register at a time.
struct Packed {
  std::vector<Lanes> lanes;

  Packed() = default;
  Packed(size_t count, double fill) : lanes((count + kLanes - 1) / kLanes, Lanes{} + fill) {}
  double operator[](size_t i) const { return lanes[i / kLanes][i % kLanes]; }
  void set(size_t i, double value) { lanes[i / kLanes][i % kLanes] = value; }
};

struct Best {
  double value;
  size_t slot;
};

// The largest of score(0), …, score(blocks − 1), ignoring NaN; slot 0 if none is above −∞.
template <class Score>
Best largest(size_t blocks, Score score) {
  Lanes values = Lanes{} - INFINITY;
  Slots where{};
  for (size_t b = 0; b < blocks; ++b) {
    const Lanes scores = score(b);
    where = scores > values ? Slots{} + int64_t(b) : where;
    values = scores > values ? scores : values;
  }
  Best best{-INFINITY, 0};
  for (size_t lane = 0; lane < kLanes; ++lane) {
    if (values[lane] > best.value) best = {values[lane], where[lane] * kLanes + lane};
  }
  return best;
}

Lanes at_least(Lanes values, double floor) { return values > floor ? values : Lanes{} + floor; }

void check_rows(const Array<const double, 2>& kernel, const Array<const int64_t>& rows) {
  const size_t n = kernel.shape(0);
  if (kernel.shape(1) != n) throw std::invalid_argument("the kernel must be square");
  if (std::any_of(rows.data(), rows.data() + rows.size(), [=](size_t row) { return row >= n; })) {
    throw std::invalid_argument("a row is out of range");
  }
}

// Improves a until the steepest pair's slope has fallen by `reduction`, and counts the steps.
// The rows of `vectors` are a, gradient, lower, upper and ridge, for kernel[rows][:, columns].
// Any further slots have no part in the kernel.
size_t ascend_pairs(Array<const double, 2> kernel, Array<const int64_t> rows,
                    Array<const int64_t> columns, Array<double, 2> vectors, double reduction,
                    size_t most_steps) {
  check_rows(kernel, rows), check_rows(kernel, columns);
  const size_t count = rows.size(), size = vectors.shape(1);
  if (vectors.shape(0) != 5 || count > size || columns.size() != count) {
    throw std::invalid_argument("there must be five vectors, with a slot for each row and column");
  }
  nb::gil_scoped_release released;
  double* a = vectors.data();
  const double *lower = a + 2 * size, *upper = a + 3 * size, *ridge = a + 4 * size;

  // A wall is ∞ where a cannot move that way, and else 0.
  Packed gradient(size, 0), diagonal(size, 0), ceiling(size, INFINITY), floor(size, INFINITY);
  const auto place = [&](size_t i, double value) {
    a[i] = value;
    ceiling.set(i, value < upper[i] ? 0 : INFINITY), floor.set(i, value > lower[i] ? 0 : INFINITY);
  };
  double least_curvature = 1e-100;
  for (size_t i = 0; i < size; ++i) {
    place(i, a[i]), gradient.set(i, vectors(1, i));
    diagonal.set(i, i < count ? kernel(rows(i), columns(i)) + ridge[i] : 0);
    least_curvature = std::max(least_curvature, 1e-14 * std::abs(diagonal[i]));
  }

  std::vector<Packed> gathered(size);  // on first use, since many rows never move
  const auto hessian = [&](size_t i) -> const Packed& {
    if (gathered[i].lanes.empty()) {
      gathered[i] = Packed(size, 0);
      const double* source = i < count ? &kernel(rows(i), 0) : nullptr;
      double* target = reinterpret_cast<double*>(gathered[i].lanes.data());
      for (size_t j = 0; source && j < count; ++j) target[j] = source[columns.data()[j]];
      gathered[i].set(i, diagonal[i]);
    }
    return gathered[i];
  };

  const size_t blocks = gradient.lanes.size();
  Lanes* gradients = gradient.lanes.data();
  const Lanes *ceilings = ceiling.lanes.data(), *floors = floor.lanes.data();
  const Lanes* diagonals = diagonal.lanes.data();
  Best top = largest(blocks, [=](size_t b) { return gradients[b] - ceilings[b]; });
  const double first =
      largest(blocks, [=](size_t b) {
        return -(gradients[b] -= top.value) - floors[b];  // only differences matter
      }).value;
  if (!(first > 0 && std::isfinite(first))) return 0;

  most_steps = std::min(most_steps, (1 << 26) / (size + 64));  // Ctrl-C waits for the call
  size_t steps = 0;
  for (double slope = first; slope > reduction * first && steps < most_steps; ++steps) {
    // The row that most wants to rise, and the partner with which it gains most.
    const size_t i = top.slot;
    const double highest = gradient[i], own = diagonal[i];
    const Lanes* rising = hessian(i).lanes.data();
    const auto [gain, j] = largest(blocks, [=](size_t b) {
      const Lanes slopes = at_least(highest - gradients[b] - floors[b], 0);
      return slopes * slopes / at_least(own + diagonals[b] - 2 * rising[b], least_curvature);
    });
    if (!(gain > 0 && top.value > -INFINITY)) break;
    slope = highest - gradient[j];
    const double curvature = std::max(own + diagonal[j] - 2 * gathered[i][j], least_curvature);
    const double above = upper[i] - a[i], below = a[j] - lower[j];
    const double length = std::min({slope / curvature, above, below});
    place(i, length == above ? upper[i] : a[i] + length);
    place(j, length == below ? lower[j] : a[j] - length);
    const Lanes* falling = hessian(j).lanes.data();
    top = largest(blocks, [=](size_t b) {
      return (gradients[b] -= length * (rising[b] - falling[b])) - ceilings[b];
    });
  }
  return steps;
}

// Adds Σ coef[k]·kernel[rows[k]] to `sum`. Reading four rows at a time keeps the memory busy.
void add_rows(Array<const double, 2> kernel, Array<const int64_t> rows, Array<const double> coef,
              Array<double> sum) {
  check_rows(kernel, rows);
  const size_t n = kernel.shape(0), count = rows.size();
  if (coef.size() != count || sum.size() != n) {
    throw std::invalid_argument("coef must fit the rows, and the sum the kernel");
  }
  nb::gil_scoped_release released;
  double* __restrict out = sum.data();
  for (size_t k = 0; k < count; k += 4) {
    const double* row[4];
    double c[4];
    for (size_t i = 0; i < 4; ++i) {
      row[i] = &kernel(rows(std::min(k + i, count - 1)), 0), c[i] = k + i < count ? coef(k + i) : 0;
    }
    for (size_t j = 0; j < n; ++j) {
      out[j] += c[0] * row[0][j] + c[1] * row[1][j] + c[2] * row[2][j] + c[3] * row[3][j];
    }
  }
}

}  // namespace

void bind_pairs(nb::module_& module) {
  module.def("ascend_pairs", ascend_pairs, "kernel"_a.noconvert(), "rows"_a, "columns"_a,
             "vectors"_a.noconvert(), "reduction"_a, "most_steps"_a);
  module.def("add_rows", add_rows, "kernel"_a.noconvert(), "rows"_a, "coef"_a, "sum"_a.noconvert());
}
