// A Newton step for a group lasso under the squared loss, on a rounded X. Each group in turn goes
// to its exact minimum, in the eigenvectors of its own Hessian (Yang and Hastie, 2024). A sweep
// reads X once, and gains several times as much as a step of conjugate gradients, unless the groups
// are strongly correlated with each other.
#pragma once

#include <optional>

#include "eigen.hpp"
#include "problem.hpp"
#include "rounded.hpp"

namespace jaxreg {

class GroupSweeps {
 public:
  explicit GroupSweeps(Problem& problem) : p_(problem) {}

  // Until they have been slow at one λ: a smaller λ is slower still.
  bool can_step() const {
    const Penalty& penalty = p_.penalty;
    auto is_plain = [&](const Index& e) {
      const auto [lower, upper] = penalty.bounds(e);
      const bool is_unbounded = lower == -kInfinity && upper == kInfinity;
      return (is_unbounded || (lower == 0 && upper == 0)) &&
             (!penalty.is_grouped(e) || penalty.l1(e, 0) == 0) &&
             std::ssize(penalty.group_of(e)) <= kLargestGroup;
    };
    return !is_slow_ && p_.loss.is_quadratic && penalty.has_groups() && penalty.is_convex() &&
           penalty.lam > 0 && std::ranges::all_of(p_.working, is_plain);
  }

  // Moves w so as to cut the violations by `reduction`. The largest is `worst` per unit of norm.
  void step(const RowHessian& hessian, double worst, double reduction) {
    const auto& X = dynamic_cast<const Rounded&>(hessian.design());
    eigens_.resize(p_.size());
    Indices order, ends;
    for (const Index& e : p_.working) {
      const List members = p_.penalty.group_of(e);
      if (members[0] != e) continue;
      order.insert(order.end(), members.begin(), members.end());
      ends.push_back(std::ssize(order));
    }
    Rounded::Image image(X, order, hessian.h.data(), worst);
    Values last_w = p_.w;
    double first = 0, earlier = kInfinity;
    for (int sweep = 0; !is_slow_; ++sweep) {
      const double momentum = sweep < 2 ? 0 : kMomentum;
      for (const Index e : order) {
        const double last = std::exchange(last_w[e], p_.w[e]);
        p_.w[e] += momentum * (p_.w[e] - last);
      }
      image.carry_on(momentum);
      double largest = 0;
      for (Index begin = 0; const Index end : ends)
        largest = std::max(largest, move(image, std::exchange(begin, end), end));
      if (sweep == 0) first = largest;
      if (largest <= std::max(reduction, kLeastReduction) * first) break;
      if (sweep % kPatience == 0) is_slow_ = !(4 * largest < std::exchange(earlier, largest));
      poll();
    }
  }

 private:
  static constexpr Index kLargestGroup = 32;
  static constexpr int kPatience = 8;  // sweeps, in which the violations must fall to a quarter
  static constexpr double kMomentum = 0.2;
  static constexpr double kLeastReduction = 1e-4;  // that the rounding of X allows
  using Small = std::array<double, kLargestGroup>;

  // Of w, in the variables u = scale·w on which the group's norm acts.
  double unit(Index e) const { return p_.penalty.is_pinned(e) ? 0 : 1 / p_.penalty.scale(e); }

  // Minimizes over one group. Returns about how far it was violated, per unit of norm.
  double move(Rounded::Image& image, Index begin, Index end) {
    const Penalty& penalty = p_.penalty;
    const List members = image.columns(begin, end);
    const Index size = end - begin, head = members[0];
    const double weight =
        penalty.is_grouped(head) ? penalty.group_weight(head) : penalty.l1(head, 0);
    Small slope{}, u{};
    image.slopes(begin, end, slope.data());
    for (Index a = 0; a < size; ++a) {
      slope[a] = (slope[a] + p_.g[members[a]]) * unit(members[a]);
      u[a] = p_.w[members[a]] * penalty.scale(members[a]);
    }
    auto norm = [&](const Small& x) { return std::sqrt(dot(x.data(), x.data(), size)); };
    if (norm(u) == 0 && norm(slope) <= weight) return 0;

    const Eigen& eigen = eigen_of(image, begin, end);
    const double top = std::ranges::max(eigen.values);
    if (!(top > 0)) return 0;
    const double ridge = penalty.l2(head) / square(penalty.scale(head));
    Small from{}, target{}, curvature{};
    for (Index k = 0; k < size; ++k) {
      const double own = std::max(eigen.values[k], 1e-6 * top);  // float32 knows no less
      from[k] = dot(&eigen.vectors[k * size], u.data(), size);
      target[k] = own * from[k] - dot(&eigen.vectors[k * size], slope.data(), size);
      curvature[k] = own + ridge;
    }
    const double least = (norm(target) - weight) / (top + ridge);
    const double radius =
        least > 0 ? best_norm(target, curvature, size, weight, least, norm(u)) : 0;
    Small to{}, violation{}, moves{};
    for (Index k = 0; k < size; ++k) {
      const double stiffness = curvature[k] + divide(weight, radius);
      const double part = radius > 0 ? target[k] / stiffness : 0;
      violation[k] = stiffness * (part - from[k]);
      axpy(part, &eigen.vectors[k * size], to.data(), size);
    }
    for (Index a = 0; const Index e : members) {
      moves[a] = to[a] * unit(e) - p_.w[e];
      p_.w[e] = to[a++] * unit(e);
    }
    image.add(begin, end, moves.data());
    return norm(violation) / std::sqrt(top);
  }

  // The root ρ ≥ `least` of Σ (target / (curvature·ρ + weight))² = 1. The sum's inverse root is
  // concave in ρ, and nearly straight, so Newton's method needs few steps.
  static double best_norm(const Small& target, const Small& curvature, Index size, double weight,
                          double least, double guess) {
    double radius = std::max(least, guess);
    for (int step = 0; step < 30; ++step) {
      double total = 0, fall = 0;
      for (Index k = 0; k < size; ++k) {
        const double inverse = 1 / (curvature[k] * radius + weight),
                     term = square(target[k] * inverse);
        total += term;
        fall += term * curvature[k] * inverse;
      }
      const double next = std::max(radius + total * (std::sqrt(total) - 1) / fall, least);
      if (std::abs(next - std::exchange(radius, next)) <= 1e-7 * next) break;
    }
    return radius;
  }

  const Eigen& eigen_of(Rounded::Image& image, Index begin, Index end) {
    const List members = image.columns(begin, end);
    std::optional<Eigen>& known = eigens_[members[0]];
    if (known) return *known;
    Values gram = image.gram(begin, end);
    for (Index at = 0; const Index e : members) {
      for (const Index other : members) gram[at++] *= unit(e) * unit(other);
    }
    return known.emplace(std::move(gram), end - begin);
  }

  Problem& p_;
  std::vector<std::optional<Eigen>> eigens_;  // by each group's first member
  bool is_slow_ = false;
};

}  // namespace jaxreg
