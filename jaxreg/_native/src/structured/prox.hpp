// Σ l1·|w| + weight·block(scale·w), within bounds: a sum whose prox is one after the other.
#pragma once

#include <memory>

#include "../penalties/block.hpp"

namespace jaxreg {

// The result of a prox.
struct Response {
  Values z;
  Face face;
  Indices is_held;  // by an entry's own terms
};

struct Prox {
  Index size() const { return std::ssize(l1); }
  // The block reads the first entries, and not the intercepts.
  Index covered() const { return block ? block->size : 0; }
  bool is_convex() const { return !block || block->is_convex; }
  bool is_opaque() const { return block && block->is_opaque; }

  // The value at λ = 1. Sets count 0.
  double cost(const Values& w) const {
    double total = block && !block->is_set ? weight * block->value(scaled(w)) : 0;
    for (Index e = 0; e < size(); ++e) total += l1[e] * std::abs(w[e]);
    return total;
  }

  void metric(Values& steps) const {
    if (!block) return;
    for (Index e = 0; e < covered(); ++e) steps[e] *= square(scale[e]);
    block->metric(Span(steps).first(covered()));
    for (Index e = 0; e < covered(); ++e) steps[e] /= square(scale[e]);
  }

  void apply(const Values& argument, const Values& steps, const Strength& strength,
             Response& out) const {
    out.z = argument;
    out.face.reset(size());
    if (block && block->leads) apply_block(steps, strength, out);
    // These loops have no branches, since most entries may be outside the working set.
    out.is_held.resize(size());
    const double lam = strength.lam;
    for (Index e = 0, end = size(); e < end; ++e) {
      const double threshold = lam * l1[e] * steps[e];
      const double shrunk = shrink(out.z[e], threshold);
      const double z = out.z[e] = std::min(std::max(shrunk, lower[e]), upper[e]);
      // A point on a wall, with nothing to press it there, is free.
      out.is_held[e] =
          (z != shrunk) | ((z == 0) & (threshold > 0)) | (steps[e] == 0) | (lower[e] == upper[e]);
    }
    if (block && !block->leads) apply_block(steps, strength, out);
    for (Index e = 0, end = size(); e < end; ++e)
      out.face.leader[e] = out.is_held[e] ? Face::kHeld : out.face.leader[e];
  }

  // The nearest point of the sets.
  Values projection(const Values& w, const Values& steps, Strength strength) const {
    Response response;
    strength.lam = 0;
    apply(w, steps, strength, response);
    return std::move(response.z);
  }

  // The subgradient (argument − z)/step, which is `rough`, or its exact value where that is known.
  double subgradient(Index e, double rough, const Response& response, double lam) const {
    const bool is_known = e >= covered() && !response.face.is_held(e);
    return is_known ? lam * l1[e] * sign(response.z[e]) : rough;
  }

  Values scaled(const Values& w) const {
    Values x(covered());
    for (Index e = 0; e < covered(); ++e) x[e] = scale[e] * w[e];
    return x;
  }

  Values l1, lower, upper, scale;
  std::shared_ptr<const Block> block;
  double weight = 1;
  bool is_scaled = false;  // whether any of `scale` is not 1

 private:
  void apply_block(const Values& steps, Strength strength, Response& out) const {
    strength.lam *= weight;
    if (strength.lam == 0 && !block->is_set) return;
    if (!is_scaled) {
      return block->prox(Span(out.z).first(covered()), View(steps).first(covered()), strength,
                         out.face);
    }
    Values x = scaled(out.z), own_steps = scaled(scaled(steps));
    block->prox(x, own_steps, strength, out.face);
    for (Index e = 0; e < covered(); ++e) {
      if (x[e] != scale[e] * out.z[e]) out.z[e] = x[e] / scale[e];
    }
  }
};

inline double largest(View values) {
  double most = 0;
  for (const double value : values) most = std::max(most, std::abs(value));
  return most;
}

// Fixed numbers in [−1, 1] with no pattern, to probe with.
inline double scatter(Index i) { return std::cos(double(i) * double(i)); }

}  // namespace jaxreg
