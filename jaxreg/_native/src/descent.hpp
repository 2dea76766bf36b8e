// A Newton step with no factor: for groups, MCP and SCAD, and supports too large to factor.
// Coordinate descent (Friedman, Hastie and Tibshirani, 2010) finds the zeros of the quadratic
// model, and conjugate gradients then solve for the rest.
#pragma once

#include "classes.hpp"
#include "factor.hpp"
#include "problem.hpp"

namespace jaxreg {

class Descent {
 public:
  explicit Descent(Problem& problem) : p_(problem), classes_(problem) {}

  // Moves w so as to cut the model's violations by `reduction`. Returns whether that was reached.
  // If the problem `is_hard`, a Cholesky factor preconditions the conjugate gradients.
  bool step(Hessian& hessian, const Values& violation, bool has_violators, double reduction,
            bool is_hard) {
    H_ = &hessian;
    const bool renews =
        !p_.loss.is_quadratic && (has_violators || !p_.penalty.is_piecewise_quadratic());
    for (Values* each : {&diagonal_, &mean_, &slope_, &pull_, &trial_})
      each->resize(p_.size(), 0.0);
    std::vector<char> moves(p_.size(), false);
    for (const Index e : p_.working) moves[e] = p_.w[e] != 0 || violation[e] != 0;
    p_.penalty.each_group(p_.working, [&](List members, double /*weight*/) {
      if (std::ranges::none_of(members, [&](Index e) { return moves[e]; })) return;
      for (const Index e : members) moves[e] = true;
    });
    // Sparse columns go by length, so that the processor can tell where each one's loop ends.
    std::array<Indices, 17> by_length;
    for (const Index e : p_.working) {
      if (moves[e]) by_length[std::min<Index>(p_.entries(e) / 4, 16)].push_back(e);
    }
    Indices moving;
    for (const Indices& each : by_length) moving.insert(moving.end(), each.begin(), each.end());
    const bool has_drifted = classes_.begin(hessian, moving);
    Indices stale;
    double worst = 0;
    for (const Index e : moving) {
      slope_[e] = p_.g[e];
      worst = std::max(worst, divide(std::abs(violation[e]), p_.norms[e]));
      if (renews || has_drifted || diagonal_[e] == 0) stale.push_back(e);
    }
    Values diagonal(stale.size());
    H_->diagonals(stale, diagonal.data());
    for (size_t a = 0; const Index e : stale) {
      diagonal_[e] = diagonal[a++];
      mean_[e] = p_.shrinkable < 0 ? 0 : H_->mean(e);
    }
    if (has_violators || is_stuck_) {
      const Indices ordered = classes_.in_order(moving);
      if (!sweep_blocks(ordered)) {
        H_->set({}, nullptr);
        for (int pass = 0; pass < (p_.penalty.is_convex() ? 2 : 4); ++pass) sweep(ordered);
      }
      classes_.shift_to_zeros();
      Values change(moving.size());
      H_->slopes(moving, change.data());
      for (size_t a = 0; a < moving.size(); ++a) slope_[moving[a]] += change[a];
    }
    return polish(moving, reduction * worst, reduction < 0.01, is_hard);
  }

 private:
  // Sweeps on the classes' blocks do not read X, so they can afford to settle the zeros.
  static constexpr int kBlockSweeps = 6;
  // Where the columns outnumber the rows, most directions have only the ridge's curvature.
  // The preconditioner then counts this share of the loss's.
  static constexpr double kWideShare = 0.1;

  // Sweeps on the classes' blocks, if there are any. Returns whether that lowered the true model.
  bool sweep_blocks(List moving) {
    Hessian* const blocks = classes_.blocks(moving, diagonal_);
    if (!blocks) return false;
    const Values from = p_.w;
    Hessian* const exact = std::exchange(H_, blocks);
    H_->set({}, nullptr);
    for (int pass = 0; pass < kBlockSweeps; ++pass) sweep(moving);
    H_ = exact;
    const double before = p_.penalty.value(moving, from);
    double change = p_.penalty.value(moving, p_.w) - before;
    Values moves;
    for (const Index e : moving) change += p_.g[e] * moves.emplace_back(p_.w[e] - from[e]);
    H_->set(moving, moves.data());
    if (change + H_->energy() / 2 <= 16 * kEpsilon * before) return true;
    p_.w = from;
    return false;
  }

  void sweep(List moving) {
    const Penalty& penalty = p_.penalty;
    for (const Index e : moving) {
      if ((penalty.lam > 0 && penalty.is_grouped(e)) || !(diagonal_[e] > 0)) continue;
      move(e, penalty.prox(e, p_.w[e] - (p_.g[e] + H_->slope(e)) / diagonal_[e], diagonal_[e]));
    }
    penalty.each_group(moving, [&](List members, double weight) { move_group(members, weight); });
    poll();
  }
  void move(Index e, double to) {
    if (to != p_.w[e]) H_->add(e, to - p_.w[e]);
    p_.w[e] = to;
  }

  // A proximal gradient step on one group, which is shortened until the curvature allows it.
  void move_group(List members, double weight) {
    const Penalty& penalty = p_.penalty;
    Values from, slope;
    double curvature = 0;
    for (const Index e : members) {
      from.push_back(p_.w[e]), slope.push_back(H_->slope(e));
      curvature = std::max(curvature, diagonal_[e] / square(penalty.scale(e)));
    }
    const double l2 = penalty.l2(members[0]) / square(penalty.scale(members[0]));
    for (int attempt = 0; attempt < 30 && curvature > 0; ++attempt) {
      for (size_t a = 0; const Index e : members) {
        const double own = curvature * square(penalty.scale(e));
        trial_[e] = penalty.prox(e, from[a] - (p_.g[e] + slope[a]) / own, own), ++a;
      }
      const double size = penalty.norm(members, trial_), threshold = weight / (curvature + l2);
      for (const Index e : members)
        move(e, size > threshold ? trial_[e] * (1 - threshold / size) : 0);
      double felt = 0, length = 0;
      for (size_t a = 0; const Index e : members) {
        if (const double d = p_.w[e] - from[a]; d != 0) {
          felt += d * (H_->slope(e) - slope[a]), length += square(penalty.scale(e) * d);
        }
        ++a;
      }
      if (felt <= 1.5 * curvature * length) return;
      curvature = felt / length;
    }
  }

  // A group's norm has the Hessian diag(stiffness) − u·uᵀ, over some places of the free entries.
  struct Group {
    Index begin, end;
    double correction;  // of the preconditioner, by the Sherman–Morrison formula
  };

  // A Newton step on the face of w, bent at its walls.
  bool polish(List moving, double goal, bool expects_many, bool is_hard) {
    const Penalty& penalty = p_.penalty;
    const Values& w = p_.w;
    penalty.violations(moving, w, slope_, pull_);
    Indices free;
    Values ridge, inverse, u;
    const bool is_wide = double(moving.size()) > p_.rows_read && p_.rows_read > 0;
    const double share_of_loss =
        is_wide && !penalty.has_groups() && p_.outputs == 1 ? kWideShare : 1;
    auto admit = [&](Index e, double stiffness, double share) {
      if (!penalty.is_inside(e, w[e]) || !(diagonal_[e] > 0)) return;
      // Centring each column takes the intercept out of the conditioning.
      const double centring =
          p_.shrinkable < 0 || e == p_.shrinkable ? 0 : square(mean_[e]) * diagonal_[p_.shrinkable];
      free.push_back(e), u.push_back(share),
          ridge.push_back(penalty.curvature(e, w[e]) + stiffness);
      inverse.push_back(1 /
                        (share_of_loss * std::max(diagonal_[e] - centring, 1e-6 * diagonal_[e]) +
                         penalty.l2(e) + stiffness));
    };
    std::vector<Group> groups;
    penalty.each_group(moving, [&](List members, double weight) {
      const double size = penalty.norm(members, w);
      if (size == 0) return;
      const Index begin = std::ssize(free);
      for (const Index e : members) {
        const double squared = square(penalty.scale(e));
        admit(e, weight / size * squared, std::sqrt(weight / size) * squared * w[e] / size);
      }
      double overlap = 0;
      for (Index a = begin; a < std::ssize(free); ++a) overlap += inverse[a] * square(u[a]);
      groups.push_back({begin, std::ssize(free), 1 / std::max(1 - overlap, 1e-12)});
    });
    for (const Index e : moving) {
      if (penalty.lam == 0 || !penalty.is_grouped(e)) admit(e, 0, 0);
    }

    const Index size = std::ssize(free);
    const bool is_centred = size && free.back() == p_.shrinkable;
    Values x(size, 0.0), r(size), z(size, 0.0), d(size, 0.0), image(size), means(size), units(size);
    for (Index a = 0; a < size; ++a) {
      r[a] = -pull_[free[a]], units[a] = 1 / p_.norms[free[a]];
      means[a] = is_centred && a + 1 < size ? mean_[free[a]] : 0;
    }
    Factor factor;
    Indices places;  // of the factor's members among the free entries
    if (is_hard && size <= kLargestFactor) {
      factor.reset(*H_);
      factor.with_columns(free, [&, a = Index(0)](Index e, auto column, double diagonal) mutable {
        if (factor.append(e, column(), diagonal, std::max(ridge[a], 0.0))) places.push_back(a);
        ++a;
      });
    }
    auto by_diagonal = [&](const Values& r) {
      for (Index a = 0; a < size; ++a) z[a] = inverse[a] * (r[a] - means[a] * r.back());
      for (const auto [begin, end, correction] : groups) {
        const double along = correction * dot(u.data() + begin, z.data() + begin, end - begin);
        for (Index a = begin; a < end; ++a) z[a] += inverse[a] * u[a] * along;
      }
      z.back() -= dot(means, z);
    };
    const bool has_classes = places.empty() && classes_.set_face(free, ridge, diagonal_);
    auto precondition = [&] {
      if (!places.empty()) {
        for (size_t k = 0; k < places.size(); ++k) image[k] = r[places[k]];
        factor.solve(image.data());
        for (size_t k = 0; k < places.size(); ++k) z[places[k]] = image[k];
      } else if (has_classes) {
        classes_.precondition(r, inverse, by_diagonal, z);
      } else {
        by_diagonal(r);
      }
    };

    // Later rounds make up for a rough product's error, unless the loss's curvature is extreme.
    const bool is_long = !p_.loss.is_kinked && penalty.is_convex() &&
                         (is_centred || p_.shrinkable < 0) && expects_many;
    Product rough;
    bool is_solved = false;
    double last = 0;
    for (Index iteration = 0; iteration < std::min<Index>(4 * size + 20, 400); ++iteration) {
      bool is_large = false;
      for (Index a = 0; a < size; ++a) is_large |= std::abs(r[a]) * units[a] > goal;
      if ((is_solved = !is_large)) break;
      precondition();
      const double fit = dot(r, z), keep = divide(fit, last);
      for (Index a = 0; a < size; ++a) d[a] = z[a] + keep * d[a];
      if (iteration == 0 && !is_hard) rough = H_->rough(free, is_long);
      if (rough) {
        rough(d.data(), image.data());
      } else {
        H_->set(free, d.data()), H_->slopes(free, image.data());
      }
      for (Index a = 0; a < size; ++a) image[a] += ridge[a] * d[a];
      for (const auto [begin, end, correction] : groups) {
        const double along = dot(u.data() + begin, d.data() + begin, end - begin);
        axpy(-along, u.data() + begin, image.data() + begin, end - begin);
      }
      const double curvature = dot(d, image);
      if (!(curvature >
            0)) {  // a concave direction leads to a wall; the search below finds how far
        if (!penalty.is_convex()) axpy(divide(4 * fit, H_->energy()), d, x);
        break;
      }
      axpy(fit / curvature, d, x), axpy(-fit / curvature, image, r);
      last = fit;
    }
    is_stuck_ = !advance(moving, free, x, groups);
    return is_solved;
  }

  // Takes as much of the step x as lowers the model. Returns whether that was all of it.
  bool advance(List moving, List free, const Values& x, const std::vector<Group>& groups) {
    const Penalty& penalty = p_.penalty;
    Values& w = p_.w;
    const double before = penalty.value(moving, w);
    Values moves(free.size());
    for (const Index e : moving) trial_[e] = w[e];
    for (int attempt = 0; attempt < 20; ++attempt) {
      const double length = std::pow(0.4, attempt);
      bool is_bent = !penalty.is_piecewise_quadratic();
      for (size_t a = 0; const Index e : free) {
        const double straight = w[e] + length * x[a++];
        is_bent |= (trial_[e] = penalty.face(e, w[e]).clip(straight)) != straight;
      }
      for (const auto [begin, end, correction] : groups) {  // one that turns round stops at 0
        const List members = free.subspan(begin, end - begin);
        double agreement = 0;
        for (const Index e : members) agreement += square(penalty.scale(e)) * w[e] * trial_[e];
        for (const Index e : members) trial_[e] = agreement > 0 ? trial_[e] : 0;
      }
      double change = 0;
      if (is_bent) {
        for (size_t a = 0; const Index e : free)
          change += slope_[e] * (moves[a++] = trial_[e] - w[e]);
        H_->set(free, moves.data());
        change += H_->energy() / 2 + penalty.value(moving, trial_) - before;
      }
      if (change <= 16 * kEpsilon * before) {
        for (const Index e : free) w[e] = trial_[e];
        return attempt == 0;
      }
    }
    return false;
  }

  Problem& p_;
  Classes classes_;
  Hessian* H_ = nullptr;
  Values diagonal_, mean_, slope_, pull_, trial_;
  bool is_stuck_ = false;
};

}  // namespace jaxreg
