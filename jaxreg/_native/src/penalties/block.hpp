// A penalty that couples entries. It gives its value, its prox, and the face that the prox ends on.
// That is all that Newton steps and the duality gap need, since a prox also gives the conjugate.
#pragma once

#include <functional>
#include <numeric>

#include "../vectors.hpp"

namespace jaxreg {

using Span = std::span<double>;
using View = std::span<const double>;

// What a sweep varies.
struct Strength {
  double lam = 1;     // of the terms that are not smooth. At 0, a prox only projects.
  double smooth = 1;  // of the others
  double bound = 1;   // a factor of a set's bound
};

// How the result of a prox follows a small change in its argument. An entry is held, or tied to
// others, or free. Along the free ones the Jacobian J is the identity, unless the face is bent.
// J is taken in the coordinates x/√step, in which it is symmetric.
class Face {
 public:
  static constexpr Index kHeld = -1;

  void reset(Index size) {
    leader.resize(size);
    std::iota(leader.begin(), leader.end(), 0);
    side.assign(size, 1.0);
    curved_.clear();
    parts_.clear();
    jacobian = nullptr;
  }

  // On the entries that `add_curved` gets before each `close`, J is diag(diagonal) + weight·u·uᵀ.
  void add_curved(Index e, double diagonal, double u) { curved_.push_back({e, diagonal, u}); }
  void close(double weight) { parts_.push_back({curved_.size(), weight}); }

  bool is_held(Index e) const { return leader[e] == kHeld; }
  bool is_flat() const { return parts_.empty() && !jacobian; }

  // v ← J·v, for a v that keeps the ties and is 0 where the face holds.
  void apply(Span v) const {
    if (jacobian) return jacobian(v);
    size_t begin = 0;
    for (const auto [end, weight] : parts_) {
      const auto part = std::span(curved_).subspan(begin, end - begin);
      double along = 0;
      for (const auto [e, diagonal, u] : part) along += weight * u * v[e];
      for (const auto [e, diagonal, u] : part) v[e] = diagonal * v[e] + along * u;
      begin = end;
    }
  }

  // About the diagonal of I − J.
  Values stiffness() const {
    Values each(leader.size(), jacobian ? 0.5 : 0.0);
    for (Index e = 0; e < std::ssize(each); ++e) {
      if (leader[e] != e) each[e] = 1;
    }
    for (const Bent& bent : curved_)
      each[bent.entry] = std::max(each[bent.entry], 1 - bent.diagonal);
    return each;
  }

  Indices leader;  // one of the entries that each is tied to, or itself, or kHeld
  Values side;     // ±1: tied entries are equal once they are multiplied by this
  std::function<void(Span)> jacobian;  // for a face that only products with J can describe

 private:
  struct Bent {
    Index entry;
    double diagonal, u;
  };
  struct Part {
    size_t end;
    double weight;
  };
  std::vector<Bent> curved_;
  std::vector<Part> parts_;
};

class Block {
 public:
  explicit Block(Index size) : size(size) {}
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  virtual ~Block() = default;

  // Ω(x). A set counts 0.
  virtual double value(View /*x*/) const { return 0; }

  // x ← argmin Σ (z − x)²/(2·step) + lam·Ω(z), for steps that `metric` leaves alone.
  // An entry whose step is 0 stays as it is. `face` comes with every entry free.
  virtual void prox(Span x, View steps, const Strength& strength, Face& face) const = 0;

  // Makes the steps as equal as `prox` needs them.
  virtual void metric(Span /*steps*/) const {}

  // For a ball: the λ of the penalty that has the same solution x, where the loss has this slope.
  virtual double multiplier(View /*x*/, View /*slope*/, const Strength& /*strength*/) const {
    return 0;
  }

  const Index size;
  bool is_set = false;
  bool is_convex = true;
  bool selects = false;     // whether solutions tend to be sparse
  bool keeps_zeros = true;  // whether an entry that the loss ignores is best at 0
  bool leads = false;       // whether its prox comes before that of L1 terms and bounds, or after
  bool is_opaque = false;   // whether its face has only a `jacobian`. It takes no step of 0.
};

// Sets the steps of `entries` to their geometric mean, which suits the most columns.
template <class Entries>
void equalize(Span steps, const Entries& entries) {
  double logs = 0;
  for (const Index e : entries) logs += std::log(steps[e]);
  const double mean = std::exp(logs / double(std::ssize(entries)));
  for (const Index e : entries) steps[e] = mean;
}

inline Indices all_entries(Index size) {
  Indices entries(size);
  std::iota(entries.begin(), entries.end(), 0);
  return entries;
}

// The entries of each group, from each entry's group.
inline std::vector<Indices> members_of(List groups) {
  std::vector<Indices> members;
  for (Index e = 0; e < std::ssize(groups); ++e) {
    members.resize(std::max<size_t>(members.size(), groups[e] + 1));
    members[groups[e]].push_back(e);
  }
  return members;
}

inline double norm_over(List entries, View x) {
  double squares = 0;
  for (const Index e : entries) squares += square(x[e]);
  return std::sqrt(squares);
}

// A bound that a sweep multiplies by a factor to some power.
struct Bound {
  double limit, power;
  double at(const Strength& strength) const { return limit * std::pow(strength.bound, power); }
  bool binds(double size, const Strength& strength) const {
    return size >= at(strength) * (1 - std::sqrt(kEpsilon));
  }
};

}  // namespace jaxreg
