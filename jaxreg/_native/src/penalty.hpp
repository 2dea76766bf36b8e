// λ·(Σ l1·|w| + ½·l2·w², less a taper, + Σ weight·‖scale·w‖ over groups), within bounds.
// Entry e is feature e / outputs of output e % outputs, and the intercepts come last.
#pragma once

#include <numeric>

#include "vectors.hpp"

namespace jaxreg {

// A penalty as Python resolves it, on standardized coefficients. Only bounds are in data units.
struct Terms {
  const double *l1, *l2, *lower, *upper;
  const double *start, *stop, *rate;  // of the taper of MCP and SCAD, or null
  const Index* groups;                // −1 for an entry in no group; or null
  std::span<const double> group_weights;
};

class Penalty {
 public:
  // A box around a point, in which the penalty is smooth.
  struct Face {
    double lower, upper;
    bool holds(double w) const { return (lower < w) & (w < upper); }
    double clip(double w) const { return std::min(std::max(w, lower), upper); }
  };

  // `scale` has an entry for each feature. Entries past the features, up to `size`, are free.
  Penalty(const Terms& terms, const Values& scale, Index outputs, Index size)
      : l1_(size, 0.0), l2_(size, 0.0), lower_(size, -kInfinity), upper_(size, kInfinity) {
    if (terms.rate) start_ = stop_ = rate_ = l1_;
    if (terms.groups) {
      scale_.assign(size, 1.0), group_.assign(size, -1);
      weights_.assign(terms.group_weights.begin(), terms.group_weights.end());
      members_.resize(weights_.size());
    }
    Index e = 0;
    for (const double s : scale) {
      for (Index k = 0; k < outputs; ++k, ++e) {
        l1_[e] = terms.l1[e] * s, l2_[e] = terms.l2[e] * s * s;
        lower_[e] = terms.lower[e], upper_[e] = terms.upper[e];
        if (terms.rate) {
          start_[e] = terms.start[e] / s, stop_[e] = terms.stop[e] / s;
          rate_[e] = terms.rate[e] * s * s;
        }
        if (terms.groups && terms.groups[e] >= 0 && weights_[terms.groups[e]] > 0) {
          scale_[e] = s, group_[e] = terms.groups[e];
          members_[group_[e]].push_back(e);
        }
        selects |= is_sparse(e), has_ridge |= l2_[e] > 0;
      }
    }
  }

  bool is_convex() const { return rate_.empty(); }
  bool has_groups() const { return !group_.empty(); }
  bool is_piecewise_quadratic() const { return is_convex() && !has_groups(); }
  bool is_grouped(Index e) const { return has_groups() && group_[e] >= 0; }
  bool is_sparse(Index e) const { return l1_[e] > 0 || is_grouped(e); }
  bool is_pinned(Index e) const { return lower_[e] == upper_[e]; }
  Face bounds(Index e) const { return {lower_[e], upper_[e]}; }
  void pin(Index e, double at) { lower_[e] = upper_[e] = bounds(e).clip(at); }

  // The limit of a huge λ, in which all that is penalized is as near to 0 as it may be.
  Penalty null() const {
    Penalty limit = *this;
    for (Index e = 0; e < std::ssize(l1_); ++e) {
      if (is_sparse(e) || l2_[e] > 0) limit.pin(e, 0);
    }
    limit.lam = 0, limit.selects = false;
    return limit;
  }

  double l2(Index e) const { return lam * l2_[e]; }
  // The slope in |w| of the L1 term and its taper.
  double l1(Index e, double w) const {
    if (is_convex()) return lam * l1_[e];
    const double slope = lam * l1_[e] - rate_[e] * tapered(e, w);
    return slope > 8 * kEpsilon * lam * l1_[e] ? slope : 0;
  }
  double curvature(Index e, double w) const {
    const bool is_concave =
        !is_convex() && lam * start_[e] < std::abs(w) && std::abs(w) < lam * stop_[e];
    return l2(e) - (is_concave ? rate_[e] : 0);
  }
  // Whether moving the entry further by `move` costs nothing, however far it goes.
  bool is_free(Index e, double w, double move) const {
    const bool is_open = std::isinf(move > 0 ? upper_[e] : lower_[e]);
    return is_open && l1(e, w) == 0 && l2(e) == 0 && !(lam > 0 && is_grouped(e));
  }
  // Whether w is at no kink of the entry's own terms, and at no bound.
  bool is_inside(Index e, double w) const {
    return bounds(e).holds(w) & ((w != 0) | (lam * l1_[e] == 0));
  }
  // The face that holds w, or that it is about to enter in the direction `move`.
  Face face(Index e, double w, double move = 0) const {
    if (lam * l1_[e] == 0) return bounds(e);
    const double side = w == 0 ? move : w;
    return {side >= 0 ? std::max(lower_[e], 0.0) : lower_[e],
            side <= 0 ? std::min(upper_[e], 0.0) : upper_[e]};
  }

  // Calls visit(members, λ·weight) for each group in `list`, which holds whole groups.
  template <class Visit>
  void each_group(List list, Visit visit) const {
    if (!has_groups() || lam == 0) return;
    for (const Index e : list) {
      if (is_grouped(e) && members_[group_[e]][0] == e) {
        visit(List(members_[group_[e]]), lam * weights_[group_[e]]);
      }
    }
  }
  // An entry in no group is its own, which lasts as long as `e` does.
  List group_of(const Index& e) const {
    return is_grouped(e) ? List(members_[group_[e]]) : List(&e, 1);
  }
  double group_weight(Index e) const { return lam * weights_[group_[e]]; }
  // While every |g| is within λ times its limit, 0 is right. An entry that is never 0 has limit 0.
  Values limits() const {
    Values each = l1_;
    for (Index e = 0; e < std::ssize(each); ++e) {
      if (is_grouped(e))
        each[e] += scale_[e] * weights_[group_[e]] / std::sqrt(double(members_[group_[e]].size()));
      if (is_pinned(e)) each[e] = 1e150;
      if (bounds(e).clip(0) != 0) each[e] = 0;
    }
    return each;
  }
  double scale(Index e) const { return scale_[e]; }
  double norm(List members, const Values& w) const {
    double squares = 0;
    for (const Index e : members) squares += square(scale_[e] * w[e]);
    return std::sqrt(squares);
  }
  template <class Entry>
  double dual_norm(List members, Entry entry) const {
    double squares = 0;
    for (const Index e : members) squares += square(entry(e) / scale_[e]);
    return std::sqrt(squares);
  }

  double value(Index e, double w) const {
    const double convex = (l1(e, w) + l2(e) * std::abs(w) / 2) * std::abs(w);
    return is_convex() ? convex
                       : convex + rate_[e] * tapered(e, w) * (lam * start_[e] + tapered(e, w) / 2);
  }
  double value(List list, const Values& w) const {
    double total = 0;
    for (const Index e : list) total += value(e, w[e]);
    each_group(list, [&](List members, double weight) { total += weight * norm(members, w); });
    return total;
  }

  // The shortest element of `slope` + the subdifferential of entry e's own terms.
  double violation(Index e, double w, double slope) const {
    // Written without branches, since the signs have no pattern that a processor could learn.
    const double size = l1(e, w), at_zero = size * double(w == 0);
    slope = shrink(slope + l2(e) * w + std::copysign(size - at_zero, w), at_zero);
    if (w > lower_[e] && w < upper_[e]) return slope;
    return (slope > 0 ? w <= lower_[e] : w >= upper_[e]) ? 0 : slope;
  }
  // The same under the whole penalty, for the gradient g. It is 0 at a solution.
  void violations(List list, const Values& w, const Values& g, Values& out) const {
    for (const Index e : list) out[e] = violation(e, w[e], g[e]);
    each_group(list, [&](List members, double weight) {
      if (const double size = norm(members, w); size > 0) {
        for (const Index e : members) {
          out[e] = violation(e, w[e], g[e] + weight * square(scale_[e]) * w[e] / size);
        }
      } else {
        const double excess = dual_norm(members, [&](Index e) { return out[e]; });
        for (const Index e : members) out[e] *= excess > weight ? 1 - weight / excess : 0;
      }
    });
  }

  // argmin of ½·second·(x − point)² + entry e's own terms.
  double prox(Index e, double point, double second) const {
    const Face box = bounds(e);
    const double near = shrink(second * point, lam * l1_[e]) / (second + l2(e));
    if (is_convex() || lam * l1_[e] == 0) return box.clip(near);
    // The minimum is that of one of the three quadratic pieces.
    const double side = sign(point), start = lam * start_[e], stop = lam * stop_[e];
    const double excess = second * std::abs(point), within = second + l2(e) - rate_[e];
    const double middle = (excess - lam * l1_[e] - rate_[e] * start) / within;
    const double far = (excess - l1(e, stop)) / (second + l2(e));
    if (within > 0) {
      return box.clip(std::abs(near) <= start ? near : side * (far >= stop ? far : middle));
    }
    const double a = box.clip(side * std::min(std::abs(near), start));
    const double b = box.clip(side * std::max(far, stop));
    return second * (a - b) * ((a + b) / 2 - point) + value(e, a) > value(e, b) ? b : a;
  }

  // The least λ at which the null model `w`, with gradient g, is a solution; 0 if none is.
  double lambda_max(List list, const Values& w, const Values& g) const {
    double top = 0;
    auto raise_until = [&](auto holds) {
      if (holds(top)) return;
      double low = std::max(top, 1e-150), high = 1e150;
      for (int halving = 0; halving < 64; ++halving) {
        const double middle = std::sqrt(low * high);
        (holds(middle) ? high : low) = middle;
      }
      top = high;
    };
    auto excess = [&](Index e, double at) {
      const double slope = w[e] == 0 ? shrink(g[e], at * l1_[e])
                                     : g[e] + at * (l2_[e] * w[e] + std::copysign(l1_[e], w[e]));
      return (slope > 0 ? w[e] <= lower_[e] : w[e] >= upper_[e]) ? 0 : slope;
    };
    for (const Index e : list) {
      if (l1_[e] > 0 && !is_grouped(e)) raise_until([&](double at) { return excess(e, at) == 0; });
    }
    for (size_t k = 0; k < members_.size(); ++k) {
      raise_until([&](double at) {
        return dual_norm(members_[k], [&](Index e) { return excess(e, at); }) <= at * weights_[k];
      });
    }
    return top * (1 + 4 * kEpsilon);
  }

  double lam = 1;
  bool selects = false, has_ridge = false;

 private:
  double tapered(Index e, double w) const {
    return Face{lam * start_[e], lam * stop_[e]}.clip(std::abs(w)) - lam * start_[e];
  }

  Values l1_, l2_, lower_, upper_, start_, stop_, rate_, scale_, weights_;
  Indices group_;
  std::vector<Indices> members_;
};

}  // namespace jaxreg
