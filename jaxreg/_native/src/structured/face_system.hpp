// The equation of a Newton step u along a face:  (H + C)·u = b,  for the Hessian H of the smooth
// part, and the curvature C = J⁻¹ − I of the face.
//
// It has one unknown for each set of tied entries, and conjugate gradients solve it. They never
// need C itself: the preconditioner inverts C + M for some M near H, so C·z = r − M·z.
// M is banded while that does well, and else it is all of H, from the stored entries.
#pragma once

#include "cholesky.hpp"
#include "model.hpp"

namespace jaxreg {

class FaceSystem {
 public:
  explicit FaceSystem(Model& model)
      : m_(model), expanded_(model.p.size(), 0.0), image_(expanded_) {}

  // `face` must be that of a prox at the model's own steps, if it is bent.
  // Returns whether it has the same ties as the last one.
  bool set_face(const Face& face, List working) {
    face_ = &face;
    const Indices last_support = std::exchange(support, {});
    const Indices last_places = std::exchange(places_, {});
    Indices place_of(m_.p.size(), -1);
    Values norms;
    shares_.clear();
    for (const Index e : working) {
      if (face.is_held(e)) continue;
      Index& place = place_of[face.leader[e]];
      if (place < 0) {
        place = std::ssize(norms);
        norms.push_back(0);
      }
      support.push_back(e);
      places_.push_back(place);
      shares_.push_back(face.side[e] / m_.prox.scale[e]);
      norms[place] += square(shares_.back()) / m_.steps[e];
    }
    size_ = std::ssize(norms);
    for (size_t a = 0; a < support.size(); ++a) shares_[a] /= std::sqrt(norms[places_[a]]);
    return support == last_support && places_ == last_places;
  }

  // Returns u, for H + damping/steps, with the error cut by `reduction`.
  Values solve(const Values& b, double damping, double reduction) {
    damping_ = damping;
    const Values right = reduce(b);
    Values x(size_, 0.0), u(m_.p.size(), 0.0);
    if (size_ == 0) return u;
    const double product = product_cost(), factor = factoring_cost();
    const double budget = factor / product;
    bool is_solved = false;
    if (budget > expected_) {
      prepare_band();
      const double most = std::min(budget, double(kMostIterations));
      const auto used = double(iterate(right, reduction, Index(most) + 1, x));
      is_solved = used <= most || std::isinf(factor);
      expected_ = is_solved ? (expected_ + used) / 2 : 2 * budget;
    }
    for (bool is_fresh = false; !is_solved && !is_fresh;) {
      const double worth = m_.loss.storing_cost(support, true) / product;
      m_.loss.store(support, debt_ > worth);
      is_fresh = m_.loss.is_fresh();
      prepare_full();
      const Index most = is_fresh ? kMostRefinements : Index(worth) + 3;
      const Index used = iterate(right, reduction, most, x);
      is_solved = used < most;
      debt_ = is_fresh ? 0 : debt_ + double(std::max<Index>(used - 1, 0));
    }
    expand(x, u);
    return u;
  }

  // What a Newton step costs, in gradient steps.
  double price() const {
    if (!face_) return 0;
    const double product = product_cost();
    const double prox = face_->jacobian ? 10 * jacobian_cost() : 100 * double(m_.p.size());
    return 3 + std::min(factoring_cost(), expected_ * product) / (product + prox);
  }

  Indices support;  // the entries that move

 private:
  static constexpr Index kMostIterations = 2000, kMostRefinements = 40;
  static constexpr Index kLargestBand = 20'000'000;  // entries
  static constexpr Index kWidestRotated = 8;  // of a band; a wider one is quicker to factor whole
  static constexpr Index kFewRows = 16;       // so many outliers cost only as many iterations

  void expand(const Values& x, Values& v) const {
    for (size_t a = 0; a < support.size(); ++a) v[support[a]] = shares_[a] * x[places_[a]];
  }
  Values reduce(const Values& v) const {
    Values x(size_, 0.0);
    for (size_t a = 0; a < support.size(); ++a) x[places_[a]] += shares_[a] * v[support[a]];
    return x;
  }

  Values times_hessian(const Values& x) {
    expand(x, expanded_);
    m_.multiply(support, expanded_, support, image_);
    Values product = reduce(image_);
    axpy(damping_, x, product);
    return product;
  }
  // x ← J·x. A bent face has no ties.
  void times_jacobian(Span x) {
    if (face_->is_flat()) return;
    bent_.assign(m_.p.size(), 0.0);
    for (Index a = 0; a < size_; ++a) bent_[support[a]] = x[a];
    face_->apply(bent_);
    for (Index a = 0; a < size_; ++a) x[a] = bent_[support[a]];
  }

  // In multiply-adds.
  double product_cost() const {
    return m_.loss.product_cost(support) + couplings_cost() + jacobian_cost() + 20.0 * size_ + 1000;
  }
  double factoring_cost() const {
    if (size_ > m_.loss.most_stored) return kInfinity;
    const auto k = double(size_);
    // The entries of a quadratic loss are stored for good, so they serve many steps. On an
    // operator, gradient steps leave few.
    const double uses = m_.p.loss.is_quadratic && !m_.p.probed ? 20 : 2;
    const double storing = m_.loss.storing_cost(support) / uses;
    return storing + k * k * k / 18 + 4 * square(double(support.size())) +
           k * (couplings_cost() + 2 * jacobian_cost());
  }
  double couplings_cost() const {
    double total = 0;
    for (const Coupling& each : m_.couplings)
      total += 4 * double(each.map.values.size()) + 10 * double(each.map.rows);
    return total;
  }
  double jacobian_cost() const {
    if (face_->jacobian) return 1e5 + 8 * std::pow(double(size_), 1.5);
    return face_->is_flat() ? 0 : 8.0 * size_ + double(m_.p.size());
  }

  // Calls add(a, b, entry) for the lower band of a coupling's Hessian. One product gives all the
  // columns that are too far apart to meet.
  template <class Add>
  void probe(const Coupling& coupling, Index bandwidth, Add add) {
    const Index period = std::min(2 * bandwidth + 1, size_);
    for (Index first = 0; first < period; ++first) {
      Values x(size_, 0.0);
      for (Index b = first; b < size_; b += period) x[b] = 1;
      expand(x, expanded_);
      for (const Index e : support) image_[e] = 0;
      Model::add_product(coupling, support, expanded_, support, image_);
      x = reduce(image_);
      for (Index b = first; b < size_; b += period) {
        for (Index a = b; a < std::min(b + bandwidth + 1, size_); ++a) add(a, b, x[a]);
      }
    }
  }

  // M is the diagonal, with the couplings whose band is narrow. On a bent face it is I.
  void prepare_band() {
    is_full_ = false;
    if (!face_->is_flat()) return;
    const bool keeps_order = std::ranges::is_sorted(places_);
    auto is_narrow = [&](const Coupling& each) {
      const Index width = each.term.bandwidth;
      return keeps_order && 4 * width < size_ && width * size_ <= kLargestBand;
    };
    Index bandwidth = 0;
    Values diagonal(m_.p.size(), 0.0);
    for (const Index e : support) diagonal[e] = m_.loss.diagonal(e) + m_.added[e];
    for (const Coupling& each : m_.couplings) {
      if (is_narrow(each)) {
        bandwidth = std::max(bandwidth, each.term.bandwidth);
      } else if (each.map.rows > kFewRows) {
        const Values curvature = each.curvature();
        for (const Index e : support)
          each.map.each(e, [&](Index i, double d) { diagonal[e] += d * d * curvature[i]; });
      }
    }
    factor_.reset(size_, bandwidth);
    for (Index a = 0; a < size_; ++a) factor_.at(a, a) = damping_;
    for (size_t a = 0; a < support.size(); ++a)
      factor_.at(places_[a], places_[a]) += square(shares_[a]) * diagonal[support[a]];
    std::vector<const Coupling*> narrow;
    for (const Coupling& each : m_.couplings) {
      if (is_narrow(each)) narrow.push_back(&each);
    }
    auto is_by_row = [](const Coupling* each) {
      return each->is_envelope() && !each->term.prox.block;
    };
    if (bandwidth <= kWidestRotated && std::ranges::all_of(narrow, is_by_row)) {
      factor_.factor();
      return rotate_in(narrow);
    }
    for (const Coupling* each : narrow)
      probe(*each, each->term.bandwidth,
            [&](Index a, Index b, double x) { factor_.at(a, b) += x; });
    factor_.factor();
  }

  // High differences need envelopes so stiff that a sum would round the loss's curvature away.
  void rotate_in(const std::vector<const Coupling*>& couplings) {
    struct Entry {
      Index first, row, place;
      double value;
    };
    std::vector<Entry> entries;
    Indices firsts;  // of each row of all the couplings
    for (const Coupling* each : couplings) {
      const Index top = std::ssize(firsts);
      firsts.resize(top + each->map.rows, size_);
      const Values curvature = each->curvature();
      for (size_t a = 0; a < support.size(); ++a) {
        each->map.each(support[a], [&](Index i, double value) {
          if (curvature[i] == 0) return;
          const Index first = firsts[top + i] = std::min(firsts[top + i], places_[a]);
          entries.push_back(
              {first, top + i, places_[a], std::sqrt(curvature[i]) * value * shares_[a]});
        });
      }
    }
    std::ranges::sort(entries, {},
                      [](const Entry& each) { return std::pair(each.first, each.row); });
    Values row(size_, 0.0);
    for (size_t k = 0; k < entries.size(); ++k) {
      row[entries[k].place] += entries[k].value;
      if (k + 1 == entries.size() || entries[k + 1].row != entries[k].row)
        factor_.add_row(entries[k].first, row);
    }
  }

  // On a bent face, (C + M)⁻¹ = J·(J − J² + J·M·J)⁻¹·J.
  void prepare_full() {
    is_full_ = true;
    full_.assign(size_ * size_, 0.0);
    for (size_t a = 0; a < support.size(); ++a) {
      double* const row = &full_[places_[a] * size_];
      const double share = shares_[a];
      m_.loss.each_stored(support[a], support,
                          [&](Index b, double h) { row[places_[b]] += share * shares_[b] * h; });
      row[places_[a]] += square(share) * m_.added[support[a]];
    }
    for (Index a = 0; a < size_; ++a) full_[a * size_ + a] += damping_;
    for (const Coupling& each : m_.couplings) {
      const Index width = std::ranges::is_sorted(places_) ? each.term.bandwidth : size_;
      probe(each, std::min(width, size_), [&](Index a, Index b, double x) {
        full_[a * size_ + b] += x;
        if (a != b) full_[b * size_ + a] += x;
      });
    }
    Values bent;
    if (!face_->is_flat()) {
      bent = full_;
      for (Index a = 0; a < size_; ++a) {
        bent[a * size_ + a] -= 1;
        times_jacobian(Span(bent).subspan(a * size_, size_));
        bent[a * size_ + a] += 1;
      }
      for (Index a = 0; a < size_; ++a) {
        for (Index b = 0; b < a; ++b) std::swap(bent[a * size_ + b], bent[b * size_ + a]);
      }
      for (Index a = 0; a < size_; ++a) {
        times_jacobian(Span(bent).subspan(a * size_, size_));
        bent[a * size_ + a] += 64 * kEpsilon;  // for the directions in which J is 0
      }
    }
    const Values& matrix = face_->is_flat() ? full_ : bent;
    factor_.reset(size_, size_);
    for (Index a = 0; a < size_; ++a) std::copy_n(&matrix[a * size_], a + 1, &factor_.at(a, 0));
    factor_.factor();
  }

  // Sets z = (C + M)⁻¹·r, and `bent` = C·z.
  void precondition(const Values& r, Values& z, Values& bent) {
    z = r;
    if (face_->is_flat()) return factor_.solve(z);
    times_jacobian(z);
    if (is_full_) {
      factor_.solve(z);
      times_jacobian(z);
    }
    for (Index a = 0; a < size_; ++a)
      bent[a] = r[a] - (is_full_ ? dot(&full_[a * size_], z.data(), size_) : z[a]);
  }

  // Returns the number of products, which is `most` if they were not enough.
  Index iterate(Values r, double reduction, Index most, Values& x) {
    std::ranges::fill(x, 0.0);
    Values z, bent = x, direction = x, bent_direction = x;
    double last = 0, goal = 0;
    for (Index count = 0; count < most; ++count) {
      precondition(r, z, bent);
      const double fit = dot(r, z), kept = divide(fit, last);
      if (count == 0) goal = square(reduction) * fit;
      if (!(fit > goal)) return count;
      for (Index a = 0; a < size_; ++a) {
        direction[a] = z[a] + kept * direction[a];
        bent_direction[a] = bent[a] + kept * bent_direction[a];
      }
      Values image = times_hessian(direction);
      axpy(1, bent_direction, image);
      const double curvature = dot(direction, image);
      if (!(curvature > 0)) return count;
      axpy(fit / curvature, direction, x);
      axpy(-fit / curvature, image, r);
      last = fit;
      poll();
    }
    return most;
  }

  Model& m_;
  const Face* face_ = nullptr;
  Index size_ = 0;
  Indices places_;  // each moving entry's unknown
  Values shares_;   // and how far it goes for a unit of that
  double damping_ = 0;

  Cholesky factor_;
  Values full_;
  bool is_full_ = false;
  double expected_ = 10;  // iterations under the band
  double debt_ = 0;       // iterations that old stored entries have wasted
  Values expanded_, image_, bent_;
};

}  // namespace jaxreg
