// The last few solutions along λ, and where the polynomial through them leads. The gradients are
// continued with the coefficients, so they agree with them even where the support has changed.
#pragma once

#include "problem.hpp"

namespace jaxreg {

class Trend {
 public:
  explicit Trend(Problem& problem) : p_(problem) {}

  void forget() { known_ = 0; }

  // Notes the problem's point as the solution at `lam`.
  void note(double lam) {
    std::shift_right(lams_.begin(), lams_.end(), 1);
    lams_[0] = lam;
    known_ = std::min(known_ + 1, kPoints);
    ++notes_;
    track_of_.resize(p_.size(), -1);
    for (const Index e : p_.working) {
      if (track_of_[e] < 0) {
        track_of_[e] = std::int32_t(tracks_.size());
        tracks_.emplace_back();
      }
      auto& [w, g, noted_at] = tracks_[track_of_[e]];
      // An entry that is new to the working set has been 0, and its gradient is taken to follow λ.
      const bool is_new = std::exchange(noted_at, notes_) != notes_ - 1;
      for (int k = kPoints - 1; k > 0; --k) {
        w[k] = is_new ? p_.w[e] : w[k - 1];
        g[k] = is_new ? p_.g[e] * divide(lams_[k], lam) : g[k - 1];
      }
      w[0] = p_.w[e];
      g[0] = p_.g[e];
    }
  }

  // Aims at `lam` by a line or, if it `may_curve`, a parabola. Returns whether there is a trend.
  bool aim(double lam, bool may_curve) {
    if (known_ < 2) return false;
    const double ahead = lam - lams_[0];
    const double last = lams_[0] - lams_[1];
    const double share = divide(ahead, last);
    last_share_ = std::clamp(share, 0.0, 1.0);
    earlier_share_ = 0;
    const double earlier = lams_[1] - lams_[2];
    if (may_curve && known_ == kPoints && share == last_share_ && divide(earlier, last) > 0.5) {
      const double bend = ahead * (ahead + last) / (last + earlier);
      last_share_ += bend / last;
      earlier_share_ = -bend / earlier;
    }
    return share > 0;
  }

  // Moves the non-zeros that way, as far as their faces allow. Returns whether any moved.
  bool move() {
    bool has_moved = false;
    for (const Index e : p_.working) {
      const double w = p_.w[e];
      if (w != 0) p_.w[e] = p_.penalty.face(e, w).clip(ahead(&Track::w, e));
      has_moved |= p_.w[e] != w;
    }
    return has_moved;
  }
  // Then moves the gradient likewise. The `hessian` allows for the entries that stopped short.
  void move_gradient(Hessian& hessian) {
    Indices stopped;
    Values misses;
    for (const Index e : p_.working) {
      p_.g[e] = g(e);
      if (const double miss = p_.w[e] - ahead(&Track::w, e); miss != 0) {
        stopped.push_back(e);
        misses.push_back(miss);
      }
    }
    if (stopped.empty()) return;
    Values change(p_.working.size());
    hessian.set(stopped, misses.data());
    hessian.slopes(p_.working, change.data());
    for (size_t a = 0; a < change.size(); ++a) p_.g[p_.working[a]] += change[a];
  }
  double g(Index e) const { return ahead(&Track::g, e); }

 private:
  static constexpr int kPoints = 3;
  using Series = std::array<double, kPoints>;  // the latest first
  struct Track {
    Series w{}, g{};
    int noted_at = -1;
  };

  double ahead(Series Track::* of, Index e) const {
    const auto [last, before, earlier] = tracks_[track_of_[e]].*of;
    const double bend = earlier_share_ == 0 ? 0 : earlier_share_ * (before - earlier);
    return last + last_share_ * (last - before) + bend;
  }

  Problem& p_;
  Series lams_{};
  std::vector<Track> tracks_;  // only of the entries that have been in the working set
  std::vector<std::int32_t> track_of_;
  int known_ = 0, notes_ = 0;
  double last_share_ = 0, earlier_share_ = 0;  // of the last two moves, which the next repeats
};

}  // namespace jaxreg
