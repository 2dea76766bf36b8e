// A Newton step by an active-set method, for an elastic net within bounds (Osborne, Presnell and
// Turlach, 2000). The support's Cholesky factor lasts from step to step, and from λ to λ. While
// the true Hessian drifts from it, a few secant pairs correct it, as in L-BFGS.
#pragma once

#include <deque>

#include "factor.hpp"
#include "problem.hpp"

namespace jaxreg {

class ActiveSet {
 public:
  explicit ActiveSet(Problem& problem) : p_(problem), is_member_(problem.size(), false) {}

  void reset(Hessian& hessian) {
    for (const Index e : factor_.members) is_member_[e] = false;
    factor_.reset(hessian), pairs_.clear();
  }

  // Moves w to the minimum of the quadratic model, over the support and the worst `violators`.
  void step(const Values& violation, Indices& violators) {
    Values& w = p_.w;
    faces_.resize(factor_.size()), descent_.resize(factor_.size());
    for (Index a = factor_.size() - 1; a >= 0; --a) {
      const Index e = factor_.members[a];
      faces_[a] = p_.penalty.face(e, w[e]), descent_[a] = -violation[e];
      if (!faces_[a].holds(w[e])) drop(a);
    }
    Indices joining;
    for (const Index e : p_.working) {
      if (!is_member_[e] && p_.penalty.is_inside(e, w[e])) joining.push_back(e);
    }
    const Index most =
        std::min<Index>(std::ssize(violators), 6 + (factor_.size() + std::ssize(joining)) / 4);
    std::ranges::partial_sort(violators, violators.begin() + most, std::greater(),
                              [&](Index e) { return std::abs(violation[e]) / p_.norms[e]; });
    joining.insert(joining.end(), violators.begin(), violators.begin() + most);
    factor_.with_columns(joining, [&](Index e, auto column, double diagonal) {
      const auto face = p_.penalty.face(e, w[e], -violation[e]);
      while (!factor_.append(e, column(), diagonal, p_.penalty.l2(e))) {
        if (!exchange(e, face, -violation[e])) return;
      }
      for (Pair& pair : pairs_)
        pair.change.push_back(dot(pair.move, column())), pair.move.push_back(0);
      is_member_[e] = true, faces_.push_back(face), descent_.push_back(-violation[e]);
    });

    for (bool is_blocked = true; is_blocked; poll()) {  // each round but the last drops a member
      direction_ = descent_;
      solve(direction_);
      const auto [length, blocker] = reach(direction_, 1);
      advance(direction_, length, blocker);
      for (double& descent : descent_) descent *= 1 - length;
      if ((is_blocked = blocker >= 0)) drop(blocker);
    }
  }

  // Learns from the step from `w` with gradient `g` to the present point.
  void learn(const Values& w, const Values& g) {
    for (const Index e : p_.working) {
      if (!is_member_[e] && p_.w[e] != w[e]) return;
    }
    if (pairs_.size() == kPairs) pairs_.pop_front();
    Pair& pair = pairs_.emplace_back(Pair{Values(factor_.size()), Values(factor_.size())});
    for (Index a = 0; a < factor_.size(); ++a) {
      const Index e = factor_.members[a];
      pair.move[a] = p_.w[e] - w[e];
      pair.change[a] = p_.g[e] - g[e] + p_.penalty.l2(e) * pair.move[a];
    }
  }

 private:
  static constexpr size_t kPairs = 16;
  struct Pair {
    Values move, change;
  };

  void drop(Index a) {
    is_member_[factor_.members[a]] = false;
    factor_.drop(a);
    faces_.erase(faces_.begin() + a), descent_.erase(descent_.begin() + a);
    for (Pair& pair : pairs_) {
      pair.move.erase(pair.move.begin() + a), pair.change.erase(pair.change.begin() + a);
    }
  }

  void solve(Values& x) const {
    double weight[kPairs], along[kPairs];
    for (Index k = std::ssize(pairs_) - 1; k >= 0; --k) {
      const double curvature = dot(pairs_[k].move, pairs_[k].change);
      weight[k] = curvature > 0 ? 1 / curvature : 0, along[k] = weight[k] * dot(pairs_[k].move, x);
      axpy(-along[k], pairs_[k].change, x);
    }
    factor_.solve(x.data());
    for (size_t k = 0; k < pairs_.size(); ++k) {
      axpy(along[k] - weight[k] * dot(pairs_[k].change, x), pairs_[k].move, x);
    }
  }

  // How far the members can go, up to `most`, and the one that then meets a wall, or −1.
  std::pair<double, Index> reach(const Values& direction, double most) const {
    Index blocker = -1;
    for (Index a = 0; a < factor_.size(); ++a) {
      const double w = p_.w[factor_.members[a]], d = direction[a];
      const double room = d > 0 ? faces_[a].upper - w : w - faces_[a].lower;
      if (room < most * std::abs(d)) most = room / std::abs(d), blocker = a;
    }
    return {most, blocker};
  }
  void advance(const Values& direction, double length, Index blocker) {
    for (Index a = 0; a < factor_.size(); ++a) {
      double& w = p_.w[factor_.members[a]];
      w = faces_[a].clip(a == blocker ? direction[a] * kInfinity : w + length * direction[a]);
    }
  }

  // Column e repeats the members'. If it is the cheaper way to the same predictions, trades them
  // for it until one is gone, as the simplex method would. Returns whether one went.
  bool exchange(Index e, Penalty::Face face, double descent) {
    direction_ = factor_.combination;
    double noise = p_.norms[e], sizes = std::abs(descent);
    for (Index a = 0; a < factor_.size(); ++a) {
      const double norm = p_.norms[factor_.members[a]];
      if (std::abs(direction_[a]) * norm < 1e-11 * p_.norms[e]) direction_[a] = 0;
      noise += std::abs(direction_[a]) * norm, sizes += std::abs(direction_[a] * descent_[a]);
    }
    const double gain = descent - dot(direction_, descent_);
    const double room = gain > 0 ? face.upper - p_.w[e] : p_.w[e] - face.lower;
    if (!(std::abs(gain) > 8 * p_.rounding() * noise + 1e-9 * sizes) || room == 0) return false;
    for (double& d : direction_) d *= -sign(gain);
    const auto [length, blocker] = reach(direction_, room);
    if (std::isinf(length)) return false;
    advance(direction_, length, blocker);
    p_.w[e] = face.clip(blocker < 0 ? gain * kInfinity : p_.w[e] + length * sign(gain));
    if (blocker >= 0) drop(blocker);
    return blocker >= 0;
  }

  Problem& p_;
  Factor factor_;
  std::vector<char> is_member_;
  std::deque<Pair> pairs_;
  // For each member: its face, minus the model's slope on it, and its share of the step.
  std::vector<Penalty::Face> faces_;
  Values descent_, direction_;
};

}  // namespace jaxreg
