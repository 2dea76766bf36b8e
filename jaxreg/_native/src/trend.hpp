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
    std::ranges::rotate(points_, points_.end() - 1);
    known_ = std::min(known_ + 1, kPoints);
    ++notes_;
    Point& last = points_[0];
    last.lam = lam;
    last.w.resize(p_.size());
    last.g.resize(p_.size());
    noted_at_.resize(p_.size(), 0);
    for (const Index e : p_.working) {
      last.w[e] = p_.w[e];
      last.g[e] = p_.g[e];
      if (std::exchange(noted_at_[e], notes_) == notes_ - 1) continue;
      // An entry that is new to the working set has been 0, and its gradient is taken to follow λ.
      for (int k = 1; k < known_; ++k) {
        points_[k].w[e] = p_.w[e];
        points_[k].g[e] = p_.g[e] * divide(points_[k].lam, lam);
      }
    }
  }

  // Aims at `lam` by a line or, if it `may_curve`, a parabola. Returns whether there is a trend.
  bool aim(double lam, bool may_curve) {
    if (known_ < 2) return false;
    const double ahead = lam - points_[0].lam;
    const double last = points_[0].lam - points_[1].lam;
    const double share = divide(ahead, last);
    last_share_ = std::clamp(share, 0.0, 1.0);
    earlier_share_ = 0;
    const double earlier = points_[1].lam - points_[2].lam;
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
      if (w != 0) p_.w[e] = p_.penalty.face(e, w).clip(ahead(&Point::w, e));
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
      if (const double miss = p_.w[e] - ahead(&Point::w, e); miss != 0) {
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
  double g(Index e) const { return ahead(&Point::g, e); }

 private:
  static constexpr int kPoints = 3;
  struct Point {
    double lam = 0;
    Values w, g;
  };

  double ahead(Values Point::* of, Index e) const {
    const double last = (points_[0].*of)[e];
    const double before = (points_[1].*of)[e];
    const double bend = earlier_share_ == 0 ? 0 : earlier_share_ * (before - (points_[2].*of)[e]);
    return last + last_share_ * (last - before) + bend;
  }

  Problem& p_;
  std::array<Point, kPoints> points_;  // the latest first
  int known_ = 0, notes_ = 0;
  std::vector<int> noted_at_;
  double last_share_ = 0, earlier_share_ = 0;  // of the last two moves, which the next repeats
};

}  // namespace jaxreg
