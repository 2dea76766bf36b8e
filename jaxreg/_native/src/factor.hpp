// L·Lᵀ = H + ridge on a set of entries, updated as entries join and leave
// (Gill, Golub, Murray and Saunders, 1974).
#pragma once

#include "hessian.hpp"

namespace jaxreg {

constexpr Index kLargestFactor = 2500;

class Factor {
 public:
  Index size() const { return std::ssize(members); }

  void reset(Hessian& hessian) {
    hessian_ = &hessian;
    members.clear(), ridge_.clear(), norms_.clear(), inverse_.clear();
    is_exact = true;
  }

  // Calls join(e, H[members, e], H[e, e]) for each of `list`, which may append e and drop others.
  template <class Join>
  void with_columns(List list, Join join) {
    Values block, column;
    for (Index first = 0; first < std::ssize(list); first += 24) {
      const List part = list.subspan(first, std::min<Index>(24, std::ssize(list) - first));
      Indices rows = members;
      rows.insert(rows.end(), part.begin(), part.end());
      block.resize(rows.size() * part.size());
      hessian_->block(rows, part, block.data());
      for (size_t b = 0; b < part.size(); ++b) {
        const double* entries = &block[b * rows.size()];
        auto on_members = [&]() -> const Values& {  // which keep their order in `rows`
          column.resize(members.size());
          for (size_t a = 0, at = 0; a < members.size(); ++a, ++at) {
            while (rows[at] != members[a]) ++at;
            column[a] = entries[at];
          }
          return column;
        };
        join(part[b], on_members, entries[rows.size() - part.size() + b]);
      }
      poll();
    }
  }

  // Appends e, unless its column depends on the members'. Then `combination` gives it from them.
  bool append(Index e, const Values& column, double diagonal, double ridge) {
    const Index k = size();
    if (std::ssize(lower_) < start(k + 1)) lower_.resize(2 * start(k + 1), 0.0);
    double* const last = row(k);
    std::ranges::copy(column, last);
    forward(last);
    double pivot = diagonal + ridge - dot(last, last, k);
    if (!(pivot > 1e-9 * diagonal)) {  // most of its digits have cancelled
      combination.assign(last, last + k);
      backward(combination.data());
      double reach = std::sqrt(diagonal), least = 0;
      for (Index a = 0; a < k; ++a) reach += std::abs(combination[a]) * norms_[a];
      if (hessian_->has_rows()) {
        pivot = refine(e, ridge, last), least = square(16 * kEpsilon * reach);
      } else {
        is_exact = false, least = 64 * kEpsilon * square(reach);
      }
      if (!(pivot > least)) return false;
    }
    last[k] = std::sqrt(pivot);
    members.push_back(e), inverse_.push_back(1 / last[k]);
    ridge_.push_back(ridge), norms_.push_back(std::sqrt(diagonal));
    return true;
  }

  // Removes the member at `place`, by Givens rotations.
  void drop(Index place) {
    const Index k = size() - 1;
    members.erase(members.begin() + place);
    for (Values* each : {&ridge_, &norms_, &inverse_}) each->erase(each->begin() + place);
    Values cosine(k), sine(k);
    for (Index a = place; a < k; ++a) {
      double* const to = row(a);
      const double* const from = row(a + 1);
      std::copy_n(from, place, to);
      double x = from[place];
      for (Index b = place; b < a; ++b) {
        to[b] = cosine[b] * x + sine[b] * from[b + 1];
        x = cosine[b] * from[b + 1] - sine[b] * x;
      }
      to[a] = std::sqrt(x * x + square(from[a + 1])), inverse_[a] = 1 / to[a];
      cosine[a] = x * inverse_[a], sine[a] = from[a + 1] * inverse_[a];
    }
  }

  // x ← L⁻¹·x, four rows at a time, so that their sums overlap.
  void forward(double* x) const {
    Index a = 0;
    for (; a + 4 <= size(); a += 4) {
      const double* const rows[] = {row(a), row(a + 1), row(a + 2), row(a + 3)};
      const Index whole = a / kWidth * kWidth;
      Vec sums[4] = {};
      for (Index i = 0; i < whole; i += kWidth) {
        for (int r = 0; r < 4; ++r) sums[r] += load(rows[r] + i) * load(x + i);
      }
#pragma GCC unroll 4
      for (int r = 0; r < 4; ++r) {
        double rest = x[a + r] - sum(sums[r]);
        if (whole < a) {
          for (Index i = a - 4; i < a; ++i) rest -= rows[r][i] * x[i];
        }
        for (int i = 0; i < r; ++i) rest -= rows[r][a + i] * x[a + i];
        x[a + r] = rest * inverse_[a + r];
      }
    }
    for (; a < size(); ++a) x[a] = (x[a] - dot(row(a), x, a)) * inverse_[a];
  }

  // x ← L⁻ᵀ·x.
  void backward(double* __restrict x) const {
    Index a = size();
    for (; a % 4; --a) axpy(-(x[a - 1] *= inverse_[a - 1]), row(a - 1), x, a - 1);
    for (a -= 4; a >= 0; a -= 4) {
      const double *p = row(a), *q = row(a + 1), *r = row(a + 2), *s = row(a + 3);
      const double fourth = x[a + 3] *= inverse_[a + 3];
      const double third = x[a + 2] = (x[a + 2] - fourth * s[a + 2]) * inverse_[a + 2];
      const double second = x[a + 1] =
          (x[a + 1] - fourth * s[a + 1] - third * r[a + 1]) * inverse_[a + 1];
      const double first = x[a] =
          (x[a] - fourth * s[a] - third * r[a] - second * q[a]) * inverse_[a];
      for (Index i = 0; i < a; ++i)
        x[i] -= first * p[i] + second * q[i] + third * r[i] + fourth * s[i];
    }
  }

  void solve(double* x) const { forward(x), backward(x); }

  Indices members;
  Values combination;
  bool is_exact = true;  // false once a pivot has lost its digits, with no rows to get them back

 private:
  static Index start(Index a) { return a * (a + 1) / 2; }
  double* row(Index a) { return &lower_[start(a)]; }
  const double* row(Index a) const { return &lower_[start(a)]; }

  // Projects column e off the members' in the space of the rows, as Gram–Schmidt would, which
  // keeps twice the digits. Corrects `combination` and L's `last` row, and returns the pivot.
  double refine(Index e, double ridge, double* last) {
    Indices list = members;
    list.push_back(e);
    Values moves(list.size(), 1.0), miss(size());
    for (int round = 0;; ++round) {
      for (Index a = 0; a < size(); ++a) moves[a] = -combination[a];
      hessian_->set(list, moves.data());
      if (round == 2) break;
      hessian_->slopes(members, miss.data());
      for (Index a = 0; a < size(); ++a) miss[a] += ridge_[a] * moves[a];
      forward(miss.data());
      axpy(1, miss.data(), last, size());
      backward(miss.data());
      axpy(1, miss, combination);
    }
    double pivot = hessian_->energy() + ridge;
    for (Index a = 0; a < size(); ++a) pivot += ridge_[a] * square(moves[a]);
    return pivot;
  }

  Hessian* hessian_ = nullptr;
  Values lower_, inverse_, ridge_, norms_;
};

}  // namespace jaxreg
