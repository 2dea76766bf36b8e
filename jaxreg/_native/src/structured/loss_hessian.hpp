// The loss's Hessian, as products with X until those have cost as much as storing its entries.
// Stored entries outlive the point at which they were made, since they still precondition well.
#pragma once

#include "structure.hpp"

namespace jaxreg {

constexpr Index kMostStored = 2500;  // rows of a dense matrix, which then takes 50 MB

class LossHessian {
 public:
  LossHessian(Problem& problem, bool is_shared)
      : p_(problem), repeats_(is_shared ? problem.outputs : 1), place_(p_.size() / repeats_, -1) {
    // An operator's user counts on there being nothing of the matrix's size.
    const double side = std::sqrt(p_.rows_read * double(p_.centre.size()));
    if (p_.probed) most_stored = std::clamp(Index(side / 8), kAlwaysStored, kMostStored);
  }

  // Moves to the problem's present point.
  void renew() {
    if (exact_ && p_.loss.is_quadratic) return;
    exact_ = p_.hessian(0);
    diagonal_.assign(place_.size(), -1.0);
    spent_ = 0;
    if (known_.empty()) source_ = exact_;
  }
  Hessian& exact() { return *exact_; }
  bool is_fresh() const { return source_ == exact_; }

  double diagonal(Index e) {
    if (p_.probed) return p_.sums.curvature / double(p_.outputs) * square(p_.norms[e]);
    double& found = diagonal_[key(e)];
    if (found < 0) found = exact_->diagonal(e);
    return found;
  }

  // out[to] = H[to, from]·v[from], where `from` is among `to`.
  void multiply(List from, const Values& v, List to, Values& out) {
    if (is_fresh() && storing_cost(to) == 0) return multiply_stored(from, v, to, out);
    set(from, v);
    Values slopes(to.size());
    exact_->slopes(to, slopes.data());
    for (size_t a = 0; a < to.size(); ++a) out[to[a]] = slopes[a];
    spent_ += reading_cost(from) + reading_cost(to);
    if (spent_ > storing_cost(to, !is_fresh()) && entries_of(to) > square(keys_of(to))) {
      spent_ = 0;
      store(to, true);
    }
  }
  // Gives v to the exact Hessian.
  void set(List from, const Values& v) {
    Indices moved;
    Values moves;
    for (const Index e : from) {
      if (v[e] == 0) continue;
      moved.push_back(e);
      moves.push_back(v[e]);
    }
    exact_->set(moved, moves.data());
  }

  // Costs are in multiply-adds of vectors. Those of matrices are three times as fast.
  double product_cost(List list) const {
    const bool is_stored = is_fresh() && storing_cost(list) == 0;
    return is_stored ? double(list.size() * known_.size()) : 2 * reading_cost(list);
  }
  double storing_cost(List list, bool anew = false) const {
    if (!anew && known_.size() == place_.size()) return 0;
    if (keys_of(list) > double(most_stored)) return kInfinity;
    double missing = 0;
    each_key(list, [&](Index /*e*/, Index j) { missing += anew || place_[j] < 0; });
    if (missing == 0) return 0;
    missing /= double(repeats_);
    if (p_.probed) return missing * 2 * p_.probed->cost;
    const double others = anew ? 0 : double(known_.size());
    const double length = std::max(entries_of(list) / double(list.size()), 1.0);
    return missing * ((others + missing / 2) * length / 3 + p_.rows_read);
  }

  void store(List list, bool must_be_fresh) {
    Indices fresh = missing(list);
    if ((must_be_fresh && !is_fresh()) || std::ssize(known_) + std::ssize(fresh) > most_stored) {
      for (const Index e : known_) place_[key(e)] = -1;
      known_.clear();
      source_ = exact_;
      fresh = missing(list);
    }
    Index first = std::ssize(known_);
    reserve(first + std::ssize(fresh));
    for (const Index e : fresh) {
      place_[key(e)] = std::ssize(known_);
      known_.push_back(e);
    }
    Values part;
    for (Index end = 0; first < std::ssize(known_); first = end) {
      end = std::min<Index>(first + kChunk, std::ssize(known_));
      part.resize((end - first) * end);
      source_->block(List(known_).first(end), List(known_).subspan(first, end - first),
                     part.data());
      for (Index b = first; b < end; ++b) {
        for (Index a = 0; a <= b; ++a)
          matrix_[a * stride_ + b] = matrix_[b * stride_ + a] = part[(b - first) * end + a];
      }
    }
  }

  // Calls visit(b, H[e, list[b]]) for the stored entries that may not be 0.
  template <class Visit>
  void each_stored(Index e, List list, Visit visit) const {
    const double* const entries = row(e);
    for (Index b = 0; b < std::ssize(list); ++b) {
      if (repeats_ == 1 || list[b] % repeats_ == e % repeats_)
        visit(b, entries[place_[key(list[b])]]);
    }
  }

  Index most_stored = kMostStored;

 private:
  static constexpr Index kAlwaysStored = 512;
  static constexpr Index kChunk = 24;  // columns that `Hessian::block` multiplies together

  Index key(Index e) const { return repeats_ == 1 ? e : e / repeats_; }
  const double* row(Index e) const { return &matrix_[place_[key(e)] * stride_]; }
  // Calls visit(entry, its key) along a sorted `list`, with no division for most entries.
  template <class Visit>
  void each_key(List list, Visit visit) const {
    for (Index j = 0; const Index e : list) {
      if (e >= (j + 1) * repeats_) j = key(e);
      visit(e, j);
    }
  }
  double keys_of(List list) const {
    if (repeats_ == 1) return double(list.size());
    Index count = 0, last = -1;
    each_key(list, [&](Index /*e*/, Index j) { count += std::exchange(last, j) != j; });
    return double(count);
  }
  double entries_of(List list) const {
    if (p_.probed) return p_.probed->cost;
    if (!exact_->has_rows()) return double(list.size() * place_.size()) + 1;
    double total = 0;
    for (const Index e : list) total += double(p_.entries(e));
    return total;
  }
  double reading_cost(List list) const { return entries_of(list) + p_.rows_read; }

  // One entry for each key of a sorted `list` that is not stored.
  Indices missing(List list) const {
    Indices found;
    for (const Index e : list) {
      const Index first = key(e) * repeats_;
      if (place_[key(e)] < 0 && (found.empty() || found.back() != first)) found.push_back(first);
    }
    return found;
  }

  void reserve(Index size) {
    if (padded(size) <= stride_) return;
    const Index stride =
        padded(std::min(2 * size, std::min<Index>(most_stored, std::ssize(place_)))) + 8;
    Values wider(stride * stride, 0.0);
    for (Index a = 0; a < std::ssize(known_); ++a)
      std::copy_n(&matrix_[a * stride_], known_.size(), &wider[a * stride]);
    matrix_ = std::move(wider);
    stride_ = stride;
  }

  // The stored rows of `from`, a few at a time, for each of the outputs that share them.
  [[gnu::noinline]] void multiply_stored(List from, const Values& v, List to, Values& out) const {
    constexpr Index kRows = 8;
    const Index size = padded(std::ssize(known_));
    Values images(size * repeats_, 0.0), factors(kRows * repeats_);
    std::array<const double*, kRows> rows{};
    for (auto next = from.begin(); next != from.end();) {
      std::ranges::fill(factors, 0.0);
      rows.fill(row(*next));
      for (Index r = 0; r < kRows && next != from.end(); ++r) {
        const Index first = key(*next) * repeats_;
        rows[r] = row(first);
        for (; next != from.end() && first <= *next && *next < first + repeats_; ++next)
          factors[(*next - first) * kRows + r] = v[*next];
      }
      for (Index k = 0; k < repeats_; ++k) {
        std::array<Vec, kRows> own;
        for (Index r = 0; r < kRows; ++r) own[r] = all(factors[k * kRows + r]);
        double* const image = &images[k * size];
        for (Index i = 0; i < size; i += kWidth) {
          Vec total = load(image + i);
#pragma GCC unroll 8
          for (Index r = 0; r < kRows; ++r) total += own[r] * load(rows[r] + i);
          jaxreg::store(image + i, total);
        }
      }
    }
    each_key(to, [&](Index e, Index j) { out[e] = images[(e - j * repeats_) * size + place_[j]]; });
  }

  Problem& p_;
  const Index repeats_;  // the outputs that share each stored entry. A key stands for them all.
  std::shared_ptr<Hessian> exact_, source_;  // at the present point, and of the stored entries
  Values diagonal_, matrix_;
  Indices known_, place_;  // the entry in each stored row, and the row of each key
  Index stride_ = 0;
  double spent_ = 0;
};

}  // namespace jaxreg
