// The working set: the features that may be non-zero. Steps and their gradients keep to it, and a
// bound on the gradient of the rest shows that they are rightly 0.
#pragma once

#include "penalty.hpp"

namespace jaxreg {

// The places of the flags that are set, which may be few.
inline Indices flagged(const std::vector<char>& flags) {
  Indices places;
  const char *const first = flags.data(), *const end = first + flags.size();
  for (auto* at = first; (at = static_cast<const char*>(std::memchr(at, true, end - at))); ++at)
    places.push_back(at - first);
  return places;
}

class WorkingSet {
 public:
  // It takes every feature once it needs more than `most`, since screening has its cost too.
  void begin(const Penalty& penalty, const Values& w, Index outputs, Index most) {
    outputs_ = outputs, most_ = most, outside_ = limits_ = penalty.limits();
    contains_.assign(w.size() / outputs, false);
    Indices chosen;
    for (Index e = 0; e < std::ssize(w); ++e) {
      if (limits_[e] == 0) permanent_.push_back(e / outputs);
      if (w[e] != 0) choose(penalty.group_of(e), chosen);
    }
    redraw(chosen);
  }

  bool contains(Index feature) const { return contains_[feature]; }
  bool is_whole() const { return features.size() == contains_.size(); }

  // The entries outside the set for which factor·sizes + slack·norms exceeds their limit at λ.
  Indices suspects(const Values& sizes, double factor, const Values& norms, double slack,
                   double lam) const {
    const Index size = std::ssize(limits_);
    Indices found(size);
    Index count = 0, e = 0;
    auto note = [&](Index entry, Index is_suspect) {  // a branch would have no pattern
      found[count] = entry;
      count += is_suspect;
    };
    for (; e + kWidth <= size; e += kWidth) {
      const Bits exceeds =
          factor * load(&sizes[e]) + slack * load(&norms[e]) > lam * load(&outside_[e]);
#pragma GCC unroll 8
      for (int k = 0; k < kWidth; ++k) note(e + k, exceeds[k] & 1);
    }
    for (; e < size; ++e) note(e, factor * sizes[e] + slack * norms[e] > lam * outside_[e]);
    found.resize(count);
    return found;
  }

  // The least λ at which no entry outside the set has a size beyond its limit.
  double least_lam(const Values& sizes) const {
    double lam = 0;
    for (size_t e = 0; e < sizes.size(); ++e) {
      if (sizes[e] > lam * outside_[e]) lam = sizes[e] / outside_[e];
    }
    return lam;
  }

  // Keeps what is non-zero, and what the sequential strong rule (Tibshirani and others, 2012) says
  // may be at `share` of this λ. size(e) bounds |g[e]|, and only `suspects` can come in.
  // Returns whether one that came in may be violated at this λ.
  template <class Size>
  bool screen(const Penalty& penalty, const Values& w, List suspects, double share, Size size) {
    Indices chosen, seen;
    bool is_urgent = false;
    auto surplus = [&](Index e, double at) {
      return std::max(size(e) - at * penalty.l1(e, 0), 0.0);
    };
    auto judge = [&](const Index& e) {
      const List members = penalty.group_of(e);
      auto exceeds = [&](double at) {
        if (!penalty.is_grouped(e)) return surplus(e, at) > 0 && !penalty.is_pinned(e);
        return penalty.dual_norm(members, [&](Index m) { return surplus(m, at); }) >
               at * penalty.group_weight(e);
      };
      if (std::ranges::none_of(members, [&](Index m) { return w[m] != 0; }) && !exceeds(share))
        return;
      choose(members, chosen);
      is_urgent |= !contains_[feature_of(e)] && exceeds(1);
    };
    for (const Index& e : entries) {
      if (penalty.group_of(e)[0] == e) judge(e);
    }
    for (const Index& e : suspects) {
      if (size(e) > share * penalty.lam * limits_[e]) seen.push_back(penalty.group_of(e)[0]);
    }
    if (penalty.has_groups()) make_set(seen);
    for (const Index& e : seen) judge(e);
    // Until the check passes the set only grows, so the checks end.
    if (is_urgent) chosen.insert(chosen.end(), features.begin(), features.end());
    redraw(chosen);
    return is_urgent;
  }

  Indices features, entries;
  Indices arrivals;  // the features that the last screening took in

 private:
  Index feature_of(Index e) const { return outputs_ == 1 ? e : e / outputs_; }
  void choose(List members, Indices& chosen) const {
    for (const Index e : members) chosen.push_back(feature_of(e));
  }
  static void make_set(Indices& list) {
    std::ranges::sort(list);
    list.erase(std::unique(list.begin(), list.end()), list.end());
  }

  void redraw(Indices& chosen) {
    chosen.insert(chosen.end(), permanent_.begin(), permanent_.end());
    std::vector<char> wanted(contains_.size(), false);
    Index count = 0;
    for (const Index j : chosen) count += !std::exchange(wanted[j], true);
    if (count > most_) std::ranges::fill(wanted, true);
    features = flagged(wanted);
    for (const Index e : entries) outside_[e] = limits_[e];
    entries.clear(), arrivals.clear();
    for (const Index j : features) {
      if (!contains_[j]) arrivals.push_back(j);
      for (Index k = 0; k < outputs_; ++k) entries.push_back(j * outputs_ + k);
    }
    for (const Index e : entries) outside_[e] = std::nan("");
    contains_ = std::move(wanted);
  }

  Index outputs_ = 1, most_ = 0;
  Values limits_;
  Values outside_;  // the same, but NaN in the set, so that nothing there exceeds it
  Indices permanent_;
  std::vector<char> contains_;
};

// How much of its limit an entry must use to be worth watching at the next λ.
inline double strong_share(double lam, double next_lam) {
  return lam > 0 ? std::clamp(2 * next_lam / lam - 1, 0.7, 0.98) : 1;
}

}  // namespace jaxreg
