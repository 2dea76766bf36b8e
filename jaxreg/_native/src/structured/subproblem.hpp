// The subproblem of a proximal Newton step: minimize g·d + ½·dᵀHd + h(w + d), where h has a prox.
//
// The prox of a gradient step names a face, and a Newton step goes to the minimum on it. A few of
// those usually end at the solution. Where they wander, proximal point steps bring them nearer.
// Each of those has a smooth and convex dual, which the same Newton steps minimize under a line
// search, whatever the conditioning of H (Li, Sun and Toh, 2018).
//
// On an operator, a step on a wrong face costs many products. So gradient steps always come first,
// until the face stays the same.
#pragma once

#include "face_system.hpp"

namespace jaxreg {

struct Iterate {
  Values w;
  Values move;  // d, with the digits that w has no room for
  Values gradient;
};

class Subproblem {
 public:
  explicit Subproblem(Model& model)
      : is_open(model.p.size(), true), m_(model), system_(model), misses(model.p.size(), 0.0) {
    const Prox& prox = m_.prox;
    Index sparse = 0, rows = 0;
    for (const Index e : m_.entries) sparse += prox.l1[e] > 0 || prox.lower[e] == 0;
    for (const Coupling& each : m_.couplings) rows += each.is_envelope() ? each.map.rows : 0;
    selects = 2 * sparse > prox.size() || (prox.block && prox.block->selects);
    screens_ = selects && !m_.p.probed && prox.size() > 4 * kFirstRoom && 8 * rows < prox.size();
    if (!screens_) working = m_.entries;
    auto has_kink = [&](Index e) {
      const double width = prox.upper[e] - prox.lower[e];
      const bool is_bounded = std::isfinite(prox.lower[e]) || std::isfinite(prox.upper[e]);
      return width > 0 && (prox.l1[e] > 0 || is_bounded);
    };
    awaits_face_ = m_.p.probed && (prox.block || std::ranges::any_of(m_.entries, has_kink));
  }

  // Begins at `start`, and returns its error: the largest miss of the optimality conditions, over
  // the root of the entry's curvature. `noise`, which may be empty, is allowed in each entry.
  double begin(Iterate start, Values noise, double goal) {
    at = std::move(start);
    noise_ = std::move(noise);
    const Indices last = std::exchange(working, {});
    for (const Index e : m_.entries) {
      if (is_open[e]) working.push_back(e);
    }
    set_steps(goal);
    error_ = respond(1, nullptr);
    return error_;
  }

  // Moves `at` until its error within the working set is at most `goal`, or will not fall.
  void solve(double goal) {
    if (screens_) screen();
    set_steps(goal);
    const double first = error_ = respond(1, nullptr);
    double stretch = std::max(stretch_ / 100, 10.0);
    const double enough = std::max(goal, 1e-8 * first);
    double last_miss = kInfinity;  // the error at which Newton steps last failed to finish
    for (int round = 0; round < kMostRounds;) {
      // Gradient steps lead to where Newton steps have been seen to finish.
      double before = error_;
      const double reach = awaits_face_ ? 0 : reach_;
      const bool is_near = error_ <= reach || accelerate(std::max(goal, reach));
      if (!is_near && error_ < 0.3 * before) continue;
      before = error_;
      if (error_ > goal) follow_faces(goal);
      if (error_ <= enough) {
        reach_ = std::max(reach_, 1.5 * before);
        patience_ = kFirstPatience;
        break;
      }
      if (is_near && error_ > 10 * enough && error_ < 0.5 * last_miss) {
        last_miss = error_;
        reach_ = 0.05 * error_;
        continue;
      }
      ++round;
      const int count = proximal_point(stretch_ = stretch);
      stretch = std::min(stretch * (count <= 6 ? 10 : count <= 15 ? 3 : 0.5), kLongestStretch);
      error_ = respond(1, nullptr);
      if (error_ <= goal) break;
    }
  }

  // `at`, with the exact zeros and ties of its face, and within the sets.
  Values solution() {
    if (m_.prox.is_opaque()) return response.z;
    Values steps = steps_;
    for (const Index e : m_.entries) steps[e] *= !response.face.is_held(e);
    return m_.prox.projection(onto_face(), steps, m_.strength);
  }

  void widen() { room_ = kFirstRoom; }

  Iterate at;
  Response response;
  Indices working;
  std::vector<char> is_open;  // the other entries are held where they are
  bool selects = false;       // whether solutions tend to be sparse

 private:
  static constexpr Index kFirstRoom = 64;            // for entries to join the working set
  static constexpr int kMostRounds = 12;             // of proximal point steps
  static constexpr double kRoundingOfValue = 1e-12;  // as a share of the objective
  static constexpr int kMostFaces = 30;              // in a row
  static constexpr int kMostIdleFaces = 2;
  static constexpr double kNewtonStepsWorth = 10;  // what a run of gradient steps may cost
  static constexpr double kLongestStretch = 1e9;   // beyond this, the prox rounds w away
  static constexpr Index kFirstPatience = 12;      // gradient steps on one face, before Newton's
  static constexpr double kFewestAwaiting = 300;   // gradient steps that may wait for that

  // The model's steps on the working set. A block's prox rounds its subgradient by about ε·w/step,
  // so they are stretched until that is below the goal.
  void set_steps(double goal) {
    const Prox& prox = m_.prox;
    const Values x = prox.scaled(at.w);
    const double size = prox.is_opaque() ? largest(x) : 0;
    rounding_ = 0;
    for (Index e = 0; e < prox.covered(); ++e)
      rounding_ = std::max(rounding_, 8 * kEpsilon * std::abs(at.gradient[e]) / prox.scale[e]);
    unit_ = 1;
    for (Index e = 0; e < prox.covered(); ++e) {
      const double error =
          8 * kEpsilon * std::max(std::abs(x[e]), size) / prox.scale[e] / m_.steps[e];
      const double allowed = goal * std::sqrt(m_.reference[e]) + rounding_ * prox.scale[e];
      unit_ = std::max(unit_, divide(error, allowed));
    }
    steps_.assign(prox.size(), 0.0);
    for (const Index e : working) steps_[e] = unit_ * m_.steps[e];
  }

  // Keeps the entries that are not 0, and the likeliest of those that a steeper slope would move.
  void screen() {
    Values argument = at.w;
    for (const Index e : working)
      argument[e] -= (at.w[e] == 0 ? 1.25 : 1) * steps_[e] * at.gradient[e];
    Response ahead;
    m_.prox.apply(argument, steps_, m_.strength, ahead);
    Indices kept, candidates;
    for (const Index e : working) {
      if (at.w[e] != 0 || e >= m_.p.size() - m_.p.outputs) {
        kept.push_back(e);
      } else if (response.z[e] != 0 || ahead.z[e] != 0) {
        candidates.push_back(e);
      }
    }
    const Index room = room_ + std::ssize(kept) / 2;
    if (std::ssize(candidates) > room) {
      std::ranges::nth_element(candidates, candidates.begin() + room, std::greater(), [&](Index e) {
        return std::pair(square(response.z[e]), square(ahead.z[e]));
      });
      if (response.z[candidates[room]] != 0) room_ *= 2;  // a long run may only move as a whole
      candidates.resize(room);
    }
    working = std::move(kept);
    working.insert(working.end(), candidates.begin(), candidates.end());
    std::ranges::sort(working);
  }

  // Takes the prox of a gradient step, and returns the error. With a `centre`, the objective also
  // has the term ‖w − centre‖²/(2·stretch·steps).
  double respond(double stretch, const Values* centre) {
    const Prox& prox = m_.prox;
    Values steps = steps_, argument = at.w;
    for (const Index e : working) {
      steps[e] *= stretch;
      argument[e] = (centre ? (*centre)[e] : at.w[e]) - steps[e] * at.gradient[e];
    }
    prox.apply(argument, steps, m_.strength, response);
    double worst = 0;
    for (const Index e : working) {
      const double z = response.z[e];
      const double slope =
          prox.subgradient(e, (argument[e] - z) / steps[e], response, m_.strength.lam);
      const double smooth_slope =
          at.gradient[e] + (centre ? (at.w[e] - (*centre)[e]) / steps[e] : 0);
      misses[e] = response.face.is_held(e) ? (at.w[e] - z) / steps[e] : smooth_slope + slope;
      const double rounding = (e < prox.covered() ? rounding_ * prox.scale[e] : 0) +
                              8 * kEpsilon * std::abs(slope) + (noise_.empty() ? 0 : noise_[e]);
      if (std::abs(misses[e]) < rounding) continue;  // as most are, which spares them the root
      const double error = (std::abs(misses[e]) - rounding) / std::sqrt(m_.reference[e]);
      if (!(error <= worst)) worst = std::isnan(error) ? kInfinity : error;
    }
    return worst;
  }

  // The point of the face that agrees with `at` in the stiffest of each set of tied entries.
  Values onto_face() const {
    const Face& face = response.face;
    const Values& scale = m_.prox.scale;
    auto stiffness = [&](Index e) { return m_.diagonal[e] / square(scale[e]); };
    Indices stiffest(m_.p.size(), -1);
    for (const Index e : working) {
      if (face.is_held(e)) continue;
      Index& best = stiffest[face.leader[e]];
      if (best < 0 || stiffness(e) > stiffness(best)) best = e;
    }
    Values w = at.w;
    for (const Index e : working) {
      const Index best = face.is_held(e) ? -1 : stiffest[face.leader[e]];
      if (best < 0) {
        w[e] = response.z[e];
      } else if (best != e) {
        w[e] = face.side[e] * face.side[best] * (scale[best] * at.w[best]) / scale[e];
      }
    }
    return w;
  }

  // The iterate after a semismooth Newton step from the last response.
  Iterate newton_step(double stretch, bool is_damped, double reduction) {
    // Going to z first is right for any face, but on a flat one a shorter way keeps more digits.
    const bool is_flat = response.face.is_flat();
    Iterate next{is_flat && !is_damped ? onto_face() : response.z, at.move, at.gradient};
    const double damping = is_damped ? 1 / (stretch * unit_) : 0;
    Values change = next.w, right(m_.p.size(), 0.0);
    axpy(-1, at.w, change);
    add_product(change, next.gradient);

    const Face* face = &response.face;
    if (!is_flat && stretch * unit_ != 1) face = &natural_face(stretch);
    const bool is_same = system_.set_face(*face, working);
    for (const Index e : system_.support)
      right[e] = at.gradient[e] - next.gradient[e] - misses[e] - damping * change[e] / m_.steps[e];
    const Values u =
        system_.solve(right, damping, is_same || is_damped ? reduction : std::max(reduction, 1e-2));
    add_product(u, next.gradient);
    for (const Index e : working) {
      next.w[e] += u[e];
      next.move[e] += change[e] + u[e];
    }
    return next;
  }

  // The same z and subgradient, seen at the model's own steps.
  const Face& natural_face(double stretch) {
    Values steps = steps_, argument = response.z;
    for (const Index e : working) {
      const double slope = misses[e] - at.gradient[e] -
                           (centre_ ? (at.w[e] - (*centre_)[e]) / (stretch * steps_[e]) : 0);
      steps[e] = m_.steps[e];
      argument[e] += steps[e] * slope;
    }
    m_.prox.apply(argument, steps, m_.strength, natural_);
    return natural_.face;
  }

  void add_product(const Values& v, Values& total) {
    Indices from;
    for (const Index e : working) {
      if (v[e] != 0) from.push_back(e);
    }
    if (from.empty()) return;
    Values product(v.size());
    m_.multiply(from, v, working, product);
    for (const Index e : working) total[e] += product[e];
  }

  // How far the subproblem's objective is higher at `at`. Sets count 0.
  double rise_from(const Iterate& start, double cost) const {
    double rise = m_.prox_value(at.w) - cost;
    for (const Index e : working)
      rise += (at.gradient[e] + start.gradient[e]) / 2 * (at.move[e] - start.move[e]);
    return std::isinf(rise) ? 0 : rise;  // a user's penalty, outside its domain
  }

  // Whole Newton steps, for as long as they gain. It ends at the best of their points.
  void follow_faces(double goal) {
    const Iterate start = at;
    Iterate best = at;
    double least = error_;
    const double size = m_.size(), cost = m_.prox_value(start.w);
    for (int count = 0, idle = 0; count < kMostFaces && idle < kMostIdleFaces; ++count) {
      at = newton_step(1, false, std::clamp(divide(0.3 * goal, error_), 1e-8, 1e-2));
      error_ = respond(1, nullptr);
      // Where H is singular, a point far out may have a small error too.
      const double rise = rise_from(start, cost);
      const bool is_lower = rise <= kRoundingOfValue * size;
      if (is_lower && error_ <= goal) return;
      if (!(error_ < 1e4 * least && rise < 1e4 * size)) break;
      idle = is_lower && error_ < 0.7 * least ? 0 : idle + 1;
      if (!is_lower || error_ >= least) continue;
      best = at;
      least = error_;
    }
    at = std::move(best);
    error_ = respond(1, nullptr);
  }

  // Proximal gradient steps with momentum, which restarts when it opposes the gradient (O'Donoghue
  // and Candès, 2015). Each costs one product, and they settle a face of many small pieces.
  // Returns whether they reached the goal or an awaited face, for the price of a few Newton steps.
  bool accelerate(double goal) {
    const double worth = kNewtonStepsWorth * system_.price();
    int count = int(std::clamp(worth, awaits_face_ ? kFewestAwaiting : 10, 1000.0));
    Indices leaders;
    Index steady = 0;
    Iterate last = at;
    Values change(at.w.size(), 0.0), product = change;
    for (int age = 0; count > 0; --count, poll()) {
      const double error = respond(1 / (curvature_ * unit_), nullptr);
      if (error <= goal / 2) break;
      if (awaits_face_ && response.face.leader != leaders) {
        leaders = response.face.leader;
        steady = 0;
      } else if (awaits_face_ && ++steady >= patience_) {
        patience_ *= 2;
        break;
      }
      for (const Index e : working) {
        change[e] = response.z[e] - at.w[e];
        product[e] = 0;
      }
      add_product(change, product);
      double curvature = 0, length = 0, agreement = 0;
      for (const Index e : working) {
        curvature += change[e] * product[e];
        length += square(change[e]) / m_.steps[e];
        agreement += change[e] * (response.z[e] - last.w[e]) / m_.steps[e];
      }
      if (!(curvature <= curvature_ * length)) {
        if (!std::isfinite(curvature)) break;
        curvature_ = std::max(1.3 * curvature_, curvature / length);
        continue;
      }
      curvature_ = std::max(0.99 * curvature_, 0.1);
      age = agreement < 0 ? 0 : age + 1;
      const double momentum = age / (age + 3.0);
      auto advance = [&](double& ahead, double& behind, double next) {
        ahead = next + momentum * (next - behind);
        behind = next;
      };
      for (const Index e : working) {
        advance(at.w[e], last.w[e], response.z[e]);
        advance(at.move[e], last.move[e], at.move[e] + change[e]);
        advance(at.gradient[e], last.gradient[e], at.gradient[e] + product[e]);
      }
    }
    if (count == 0) at = std::move(last);
    error_ = respond(1, nullptr);
    return count > 0;
  }

  // Returns the number of Newton steps that it took.
  int proximal_point(double stretch) {
    const Values centre = at.w;
    centre_ = &centre;
    respond(stretch, centre_);
    int count = 0;
    for (; count < kMostFaces; ++count) {
      double error = 0, progress = 0;
      for (const Index e : working) {
        error += m_.diagonal[e] * square(at.w[e] - response.z[e]);
        progress += square(response.z[e] - centre[e]) / (stretch * steps_[e]);
      }
      if (!(error > 0.1 * progress) ||
          !search(newton_step(stretch, true, 0.02 / (stretch * unit_)), stretch))
        break;
    }
    centre_ = nullptr;
    Values change = response.z;
    axpy(-1, at.w, change);
    add_product(change, at.gradient);
    axpy(1, change, at.move);
    at.w = response.z;
    return count;
  }

  // Goes toward `next` until the dual's slope, H·(next − at)·(w − z), is nearly 0.
  bool search(const Iterate& next, double stretch) {
    const Iterate from = at;
    auto slope = [&] {
      double total = 0;
      for (const Index e : working)
        total += (next.gradient[e] - from.gradient[e]) * (at.w[e] - response.z[e]);
      return total;
    };
    const double first = slope();
    if (!(first < 0)) return false;
    double low = 0, high = 1, falling = first, rising = 0, length = 1;
    for (int trial = 0; trial < 40; ++trial) {
      for (const Index e : working) {
        at.w[e] = std::lerp(from.w[e], next.w[e], length);
        at.move[e] = std::lerp(from.move[e], next.move[e], length);
        at.gradient[e] = std::lerp(from.gradient[e], next.gradient[e], length);
      }
      respond(stretch, centre_);
      const double found = slope();
      if (std::abs(found) <= -0.2 * first || (found < 0 && length == 1)) return true;
      (found < 0 ? low : high) = length;
      (found < 0 ? falling : rising) = found;
      length = std::lerp(low, high, std::clamp(falling / (falling - rising), 0.2, 0.8));
    }
    return false;
  }

  Model& m_;
  FaceSystem system_;
  bool screens_ = false, awaits_face_ = false;
  Index room_ = kFirstRoom, patience_ = kFirstPatience;
  Values steps_, noise_;
  double unit_ = 1;      // `steps_` over the model's
  double rounding_ = 0;  // of a block's subgradient
  double error_ = 0, stretch_ = 10;
  double curvature_ = 2;      // the largest, as a multiple of the inverse of the model's steps
  double reach_ = kInfinity;  // the error from which Newton steps are expected to finish
  const Values* centre_ = nullptr;
  Response natural_;

 public:
  Values misses;  // the gradient plus a subgradient at z
};

}  // namespace jaxreg
