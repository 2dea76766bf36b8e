// The matrix [X − centre, 1], which the solver sees only through this interface.
#pragma once

#include <functional>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "poll.hpp"
#include "threads.hpp"

namespace jaxreg {

// Sets its second argument to a matrix times its first.
using Product = std::function<void(const double*, double*)>;

// What random products tell of a matrix whose columns cannot be read.
struct Probed {
  Values norms;   // about the root mean square of each column; 0 only for a column of zeros
  Values errors;  // the rounding that each column brings to a product, in the same units
  double cost;    // of a product with any columns, in multiply-adds
};

// The rows are cut into panels that stay in the cache, so that one reading of a panel serves both
// X·w and Xᵀ·r. Row vectors have `length` entries.
class Design {
 public:
  Design(Index rows, Index features)
      : rows(rows), length(padded(rows)), columns(features + 1), height(length) {
    if (rows < 1 || features < 1) throw std::invalid_argument("X has no rows or no columns");
    centre.assign(features, 0.0);
  }
  virtual ~Design() = default;

  // On the panel that starts at row `top`, for each of `count` vectors:
  // z[l] += Σ_c w[c·count + l]·column list[c], and g[c·count + l] += column list[c]·r[l].
  virtual void predict(Index top, List list, const double* w, Index count, double** z) const = 0;
  virtual void correlate(Index top, List list, double** r, Index count, double* g) const = 0;

  // Σ x·a·b over column j; u += factor·b·x; and Σ x²·a. A null `b` stands for ones.
  virtual double dot(Index j, const double* a, const double* b) const = 0;
  virtual void axpy(Index j, double factor, const double* b, double* u) const = 0;
  virtual double squares(Index j, const double* a) const = 0;

  // The same two sums, Σ x·a and Σ x²·a, for every column. `squares` may be null.
  virtual void moments(const double* a, double* dots, double* squares) const {
    for (Index j = 0; j < columns; ++j) {
      dots[j] = dot(j, a, nullptr);
      if (squares) squares[j] = this->squares(j, a);
      if (j % 64 == 0) poll();
    }
  }

  // The most columns whose Hessian is better factored than multiplied by again and again.
  virtual Index worth_factoring() const = 0;

  // A row costs no more to read than a dense one of so many columns.
  virtual double row_cost() const { return kInfinity; }

  // out[b·|left| + a] = Σ column left[a]·h·column right[b], if that has a quicker way than
  // products.
  virtual bool cross(List /*left*/, List /*right*/, const double* /*h*/, double* /*out*/) const {
    return false;
  }

  virtual Index entries(Index /*j*/) const { return length; }

  // Xᵀ·diag(h)·X on some columns, to float32's accuracy; or nothing, if that would be no quicker.
  // Work in advance is repaid only if the run of products `is_long`.
  virtual Product rough_gram(List /*list*/, const double* /*h*/, bool /*is_long*/) const {
    return {};
  }
  // The same matrix to about five digits, in fewer bytes; or null.
  virtual const Design* rounded() const { return nullptr; }

  // Not null if to read one column costs as much as a product with all.
  virtual const Probed* probed() const { return nullptr; }

  // Sets bounds[c] ≥ |column list[c]·r|.
  virtual void bound(List list, const double* r, double* bounds) const {
    for (const Index j : list) *bounds++ = std::abs(dot(j, r, nullptr));
  }

  // Where it keeps a row of X; and a copy of a vector along X's rows, in that order.
  Index place(Index row) const { return places.empty() ? row : places[row]; }
  void arrange(const double* values, double* out) const {
    for (Index i = 0; i < rows; ++i) out[place(i)] = values[i];
  }

  Index panel(Index top) const { return std::min(height, length - top); }

  // Calls read(first row, last row + 1) on stretches of whole panels, side by side if there is
  // enough `work`. Returns the sum of what it gives, which has a `+=`.
  template <class Read>
  std::invoke_result_t<Read, Index, Index> sum_panels(double work, Read read) const {
    const Index shares = std::min(shares_of(work, threads), std::max<Index>(length / height, 1));
    if (shares == 1) return read(0, length);
    auto top = [&](Index share) {
      return share == shares ? length : (length * share / shares + height / 2) / height * height;
    };
    std::vector<decltype(read(0, 0))> parts(shares);
    Team::side_by_side(shares, shares, [&](Index k) { parts[k] = read(top(k), top(k + 1)); });
    for (Index k = 1; k < shares; ++k) parts[0] += parts[k];
    return std::move(parts[0]);
  }

  // The least of `sizes` that is not 0, and the largest.
  std::pair<double, double> extremes() const {
    double least = 1, largest = 1;
    for (const double size : sizes) {
      if (size > 0) least = std::min(least, size), largest = std::max(largest, size);
    }
    return {least, largest};
  }

  Index rows, length, columns, height;
  Indices places;  // empty if the rows keep their order
  Values centre;
  Values sizes;  // the largest |entry| of each column, in each panel
  bool is_finite = true;
  Index threads = 1;  // that one problem may use
};

// Entry e of the coefficients is feature e / outputs of output e % outputs.
// Calls visit(output, its features in `list`, place), where place(a) is an index into `list`.
template <class Visit>
void by_output(List list, Index outputs, Visit visit) {
  if (outputs == 1) return visit(0, list, [](Index a) { return a; });
  const Index size = std::ssize(list);
  Indices ends(outputs + 1, 0), features(size), places(size);
  for (const Index e : list) ++ends[e % outputs + 1];
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  for (Index a = 0; a < size; ++a) {
    const Index at = ends[list[a] % outputs]++;
    features[at] = list[a] / outputs;
    places[at] = a;
  }
  for (Index k = 0, begin = 0; k < outputs; begin = ends[k++]) {
    if (ends[k] == begin) continue;
    visit(k, List(features).subspan(begin, ends[k] - begin),
          [&](Index a) { return places[begin + a]; });
  }
}

// Rows at even steps of the running weight. Their median is a centre that no outlier spoils, and
// that makes a constant column exactly 0.
inline Indices typical_rows(const double* weights, Index rows) {
  constexpr int kCount = 9;
  double total = 0, running = 0;
  for (Index i = 0; i < rows; ++i) total += weights[i];
  Indices sample;
  for (Index i = 0; i < rows; ++i) {
    running += weights[i];
    while (sample.size() < kCount && running > total * (double(sample.size()) + 0.5) / kCount) {
      sample.push_back(i);
    }
  }
  sample.resize(kCount, 0);
  return sample;
}

template <class Entry>
double median_of_medians(const Indices& sample, Entry entry) {
  auto middle = [](double a, double b, double c) {
    return std::max(std::min(a, b), std::min(std::max(a, b), c));
  };
  auto third = [&](int k) {
    return middle(entry(sample[k]), entry(sample[k + 3]), entry(sample[k + 6]));
  };
  return middle(third(0), third(1), third(2));
}

}  // namespace jaxreg
