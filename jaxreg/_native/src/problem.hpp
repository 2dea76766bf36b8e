// One problem, at its current point: what the solver and the certificate know of the data.
#pragma once

#include "hessian.hpp"
#include "loss.hpp"
#include "screening.hpp"

namespace jaxreg {

// A column whose squares underflow is given this norm², or it would pass for one of zeros.
constexpr double kLeastSquares = 1e-290;

// The loss and its slope at a point on the last step.
struct Section {
  double value, slope;
};

class Problem {
 public:
  Problem(const Loss& loss, Penalty penalty, Values norms, Index outputs)
      : loss(loss),
        penalty(std::move(penalty)),
        norms(std::move(norms)),
        outputs(outputs),
        w(this->norms.size(), 0.0),
        g(w),
        level(outputs, 0.0) {}
  Problem(const Problem&) = delete;
  Problem& operator=(const Problem&) = delete;
  virtual ~Problem() = default;

  // The Hessian here, with `damping` times a typical curvature added to each row's.
  virtual std::shared_ptr<Hessian> hessian(double damping) = 0;

  // Whether it is much quicker from a rounded X; and that one.
  virtual bool repays_rounding() const { return false; }
  virtual std::shared_ptr<Hessian> rough_hessian(double damping) { return hessian(damping); }

  // A bound on the rounding error of g[e], per unit of norms[e]; and a closer one, for one entry.
  virtual double rounding() const = 0;
  virtual double close_rounding(Index e) { return rounding() * norms[e]; }
  virtual void close_roundings(List list, double* out) {
    for (const Index e : list) *out++ = close_rounding(e);
  }
  virtual double value_rounding() const { return 0; }

  // Redraws the working set for `next_lam`, allowing g an error of `slack` per unit of norm.
  // Returns whether it took in an entry that may be violated at the present λ.
  virtual bool screen(double slack, double next_lam) = 0;

  // The rest matters only on the rows.
  virtual Index entries(Index /*e*/) const { return 0; }  // in its column
  virtual void begin_step() {}
  virtual Section along_step(double /*length*/) { return {}; }
  virtual bool stepped_far() const { return false; }
  virtual bool nears_underflow() const { return false; }
  // Whether each row keeps half its curvature over twice the moves that `hessian` holds.
  virtual bool keeps_curvature(Hessian& /*hessian*/) { return true; }
  // A bound b such that shrinking the slopes by a share t ≤ 1 costs at most t²·b; or infinity.
  virtual double shrinking_cost() { return excess() + value_rounding(); }
  // What the loss may gain beyond its slope, when rounding moves z by this mean square.
  virtual double rounding_cost(double moved) {
    return sums.curvature / double(outputs) * moved / 2;
  }
  virtual void complete_gradient() {}
  virtual void open_envelope() {}
  virtual void move_envelope() {}

  // Of the null model, which must be the present point; and a quicker guess at it.
  double lambda_max() {
    Indices every(size());
    std::iota(every.begin(), every.end(), 0);
    complete_gradient();
    return penalty.lambda_max(every, w, g);
  }
  virtual double rough_lambda_max() { return lambda_max(); }

  Index size() const { return std::ssize(w); }
  bool has_classes() const { return loss.is_shift_invariant && outputs > 1; }
  bool is_wide() const { return rows_read > 0 && double(size()) > rows_read; }
  double slope() const { return std::sqrt(sums.slope_squares); }
  double exact_loss() const { return loss.is_kinked ? sums.exact : sums.value; }
  // The loss above its infimum. Where that is not known, 0 stands in for it.
  double excess() const {
    return std::isnan(least) ? sums.size : std::max(exact_loss() - least, 0.0);
  }

  // Whether a loss with a kink is fitted exactly. Its rounding is of first order, so no share of
  // this `objective` could be proved.
  bool fits_kinks(double objective, double rounding) const {
    const double unit =
        (is_single ? std::numeric_limits<float>::epsilon() : kEpsilon) * null_excess;
    return objective <= 64 * unit && rounding <= 1024 * unit;
  }

  // The intercept of an output in the data's units, for the coefficients as they are returned; and
  // its rounding error, which is large where the columns' means are.
  std::pair<double, double> intercept(Index output) const {
    const Index end = std::ssize(centre) * outputs;
    long double total =
        level[output] + (size() > end ? static_cast<long double>(w[end + output]) : 0);
    double sizes = 0;
    for (const Index j : set.features) {
      const Index e = j * outputs + output;
      if (e >= end) continue;
      const double mean = centre[j];
      total -= static_cast<long double>(mean) * returned(w[e]), sizes += std::abs(mean * w[e]);
    }
    const long double error = std::abs(total - returned(double(total)));
    return {double(total), double(error + sizes * std::numeric_limits<long double>::epsilon())};
  }
  double returned(double x) const { return is_single ? float(x) : x; }

  // The size of the terms that make up z. Whoever evaluates the point calls this.
  void measure_terms() {
    terms = offset_size;
    for (const Index e : working) terms += norms[e] * std::abs(w[e]);
  }

  // The root mean square of what an operator's own rounding puts into z.
  double product_error() const {
    double squares = 0;
    for (Index e = 0; e < size() && probed; ++e)
      squares += square(probed->errors[e / outputs] * w[e]);
    return 4 * std::sqrt(squares);
  }

  const Loss& loss;
  Penalty penalty;
  const Values norms;  // the root mean square of each entry's column
  const Index outputs;
  Values w, g;
  WorkingSet set;
  const Indices& working = set.entries;  // for which g is current; all others are 0
  Sums sums;
  Values level;  // already taken off y, and owed to the intercept
  std::span<const double> centre;
  const Probed* probed = nullptr;  // as `Design` has it
  Index worth_factoring = 0;       // the largest support for which a factor beats iterating
  double rows_read = 0;            // in a product with X
  double row_cost = kInfinity;     // as `Design` has it
  Index threads = 1;               // that the problems of its batch may be shared among
  Index shrinkable = -1;           // the intercept, if it is the only one
  double least = 0, null_excess = 0, offset_size = 0, terms = 0;
  double width = 0;             // of the envelope
  bool has_lanes = false;       // whether `LaneSteps` makes its rough steps
  bool has_products = false;    // whether its Hessian can be applied, roughly, without forming it
  bool is_single = false;       // whether the results are returned in float32
  bool is_only_scored = false;  // whether a mean held-out loss is all that is returned
};

// The squared loss ½·wᵀ·xx·w − yxᵀ·w + ½·yy, with the intercept eliminated.
class GramProblem final : public Problem {
 public:
  GramProblem(const Loss& loss, Penalty penalty, Values norms, std::shared_ptr<StoredHessian> xx,
              const double* yx, double yy)
      : Problem(loss, std::move(penalty), std::move(norms), 1),
        xx_(std::move(xx)),
        yx_(yx),
        yy_(yy) {
    null_excess = yy / 2, offset_size = std::sqrt(yy), worth_factoring = size();
    for (Index e = 0; e < size(); ++e) {
      if (this->norms[e] == 0 && yx[e] == 0) this->penalty.pin(e, 0);
      w[e] = this->penalty.bounds(e).clip(0);
    }
    set.begin(this->penalty, w, 1, size() <= 32 ? 0 : size());
  }

  static void evaluate(std::span<GramProblem* const> batch) {
    for (GramProblem* problem : batch) problem->evaluate();
  }

  std::shared_ptr<Hessian> hessian(double /*damping*/) override { return xx_; }
  double rounding() const override { return 2 * kEpsilon * terms; }
  double value_rounding() const override { return 2 * kEpsilon * square(terms); }
  bool screen(double slack, double next_lam) override {
    if (set.is_whole() || !penalty.selects) return false;
    values_.resize(size());
    for (Index e = 0; e < size(); ++e) values_[e] = std::abs(g[e]) + slack * norms[e];
    const double share = strong_share(penalty.lam, next_lam);
    const Indices suspects = set.suspects(values_, 1, norms, 0, share * penalty.lam);
    return set.screen(penalty, w, suspects, share, [&](Index e) { return values_[e]; });
  }

 private:
  void evaluate() {
    support_.resize(size()), values_.resize(size());
    Index count = 0;
    for (const Index e : working) support_[count] = e, values_[count] = w[e], count += w[e] != 0;
    xx_->set(List(support_).first(count), values_.data());
    g = xx_->image();
    axpy(-1, yx_, g.data(), size());
    measure_terms();
    const double value = std::max((yy_ + xx_->energy()) / 2 - dot(w.data(), yx_, size()), 0.0);
    sums = {.value = value,
            .size = value,
            .slope_squares = 2 * value + value_rounding(),
            .curvature = 1,
            .steepest = 1};
  }

  std::shared_ptr<StoredHessian> xx_;
  const double* yx_;
  double yy_;
  Indices support_;
  Values values_;
};

}  // namespace jaxreg
