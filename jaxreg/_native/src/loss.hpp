// Losses. Each owns its rows' weights, and gives a value, a gradient in z, and curvature.
#pragma once

#include <optional>

#include "coupled.hpp"

namespace jaxreg {

// Weighted sums over the rows and the outputs.
struct Sums {
  double value = 0;
  double size = 0;  // of |loss|: the scale of the value's rounding
  double slope_squares = 0, slope_sizes = 0;
  double curvature = 0, steepest = 0;  // the mean of ∂²loss/∂z², and its largest value
  double pearson = 0;                  // of slope²/curvature, if the loss `has_entropy`
  double exact = 0, gap = 0;           // under an envelope: the loss itself, and its duality gap

  void operator+=(const Sums& other) {
    for (const auto sum : {&Sums::value, &Sums::size, &Sums::slope_squares, &Sums::slope_sizes,
                           &Sums::curvature, &Sums::pearson, &Sums::exact, &Sums::gap})
      this->*sum += other.*sum;
    steepest = std::max(steepest, other.steepest);
  }
};

// A run of one problem's rows. The outputs' weights and z, and the `columns` of y, lie `stride`
// apart. The outputs' results lie `out_stride` apart.
struct Rows {
  Index count, outputs, columns, stride, out_stride;
  const double *weights, *y, *z;
  const double* multipliers;  // of the envelope of a loss with a kink, with its `width`
  double width;
  double *slope, *curvature;  // results, which include the weights
  Sums* sums;                 // is added to
};

class Loss {
 public:
  virtual ~Loss() = default;

  // All the problems of a batch come together, so that a callback is paid for once.
  virtual void expand(std::span<const Rows> batch) const = 0;

  // The Hessian at all the rows. `h` is the curvature that `expand` gave, perhaps raised.
  virtual std::unique_ptr<RowHessian> hessian(const Design& X, const Rows& /*rows*/,
                                              Values h) const {
    return std::make_unique<RowHessian>(X, std::move(h));
  }

  // The least value under these weights, where that is no sum over the rows; or else NaN.
  virtual double infimum(const double* /*weights*/) const { return std::nan(""); }

  // Whether z is about to leave the range in which the loss can be computed.
  virtual bool nears_underflow(const double* /*weights*/, const double* /*z*/) const {
    return false;
  }

  virtual bool takes(Index /*rows*/, Index /*outputs*/) const { return true; }

  bool is_additive = true;  // whether it can be given a few rows at a time
  bool is_quadratic = false;
  bool is_piecewise = false;  // quadratic, so that a minimizer always exists
  bool is_kinked = false;
  bool is_of_residual = false;      // a function of y − z
  bool may_be_flat = false;         // its curvature may be 0, so Newton steps need damping
  bool has_entropy = false;         // its conjugate is an entropy, whose gap is at most a χ²
  bool is_shift_invariant = false;  // adding one number to all of z changes nothing
  bool couples_rows = false;
  bool reads_whole_rows = false;  // so that y need not have a column for each output
};

struct Expansion {
  Vec value, slope, curvature;
};
struct Entropic : Expansion {};
struct Enveloped : Expansion {
  Vec exact, gap;
};

// Weights, stores and sums expansions. Rows of weight 0 may hold anything.
class Tally {
 public:
  explicit Tally(const Rows& rows) : rows_(rows) {}

  template <class Row>
  void add(Index i, Index output, const Row& row) {
    const double* const weights = rows_.weights + output * rows_.stride + i;
    __builtin_prefetch(weights + rows_.count, 0, 2);  // for the next run of rows
    __builtin_prefetch(rows_.z + i + rows_.count, 1, 2);
    const Vec weight = load(weights);
    auto kept = [&](Vec x) { return weight > 0 ? x : Vec{}; };
    const Vec value = weight * kept(row.value), slope = kept(row.slope),
              second = kept(row.curvature);
    store(rows_.slope + output * rows_.out_stride + i, weight * slope);
    store(rows_.curvature + output * rows_.out_stride + i, weight * second);
    // Rows that are alike, as in sparse data, round alike, and that would veto the last steps.
    const Vec total = value_ + value;
    lost_ += value - (total - value_);
    value_ = total, size_ += abs(value);
    squares_ += weight * slope * slope, sizes_ += abs(weight * slope);
    curvature_ += weight * second, steepest_ = max(steepest_, second);
    if constexpr (std::is_same_v<Row, Entropic>)
      pearson_ += slope == 0 ? Vec{} : weight * slope * slope / second;
    if constexpr (std::is_same_v<Row, Enveloped>) {
      exact_ += weight * kept(row.exact), gap_ += weight * kept(row.gap);
    }
  }

  void finish() const {
    Sums& sums = *rows_.sums;
    const double lost = sum(lost_);
    sums.value += sum(value_) + (std::isfinite(lost) ? lost : 0), sums.size += sum(size_);
    sums.slope_squares += sum(squares_), sums.slope_sizes += sum(sizes_);
    sums.curvature += sum(curvature_), sums.exact += sum(exact_), sums.gap += sum(gap_);
    sums.pearson += sum(pearson_);
    for (int k = 0; k < kWidth; ++k) sums.steepest = std::max(sums.steepest, steepest_[k]);
  }

 private:
  const Rows rows_;
  Vec value_{}, lost_{}, size_{}, squares_{}, sizes_{}, curvature_{}, steepest_{}, exact_{}, gap_{};
  Vec pearson_{};
};

// Some rows, as a formula sees them.
struct Entries {
  Vec y, z;
  Vec first, second;  // what the stages found
  const Rows& rows;
  Index at;
};

// For a loss that is a sum over rows and outputs, whose expansion the `formula` gives. Up to two
// `stages` go before it, each in a loop of its own, since only a short loop's turns can overlap.
template <class Formula, class... Stages>
[[gnu::flatten]] void expand_each(std::span<const Rows> batch, Formula formula, Stages... stages) {
  for (const Rows& given : batch) {
    const Rows rows = given;  // which no store can change
    Tally tally(rows);
    for (Index k = 0; k < rows.outputs; ++k) {
      const Index top = k * rows.stride;
      double* const found[] = {rows.slope + k * rows.out_stride,
                               rows.curvature + k * rows.out_stride};
      auto entries = [&](Index i) {
        return Entries{load(rows.y + top + i),
                       load(rows.z + top + i),
                       load(found[0] + i),
                       load(found[1] + i),
                       rows,
                       top + i};
      };
      [[maybe_unused]] auto run = [&, out = found](auto stage) mutable {
        for (Index i = 0; i < rows.count; i += kWidth) store(*out + i, stage(entries(i)));
        ++out;
      };
      (run(stages), ...);
      for (Index i = 0; i < rows.count; i += kWidth) tally.add(i, k, formula(entries(i)));
    }
    tally.finish();
  }
}

// The largest u·(z − knot) − tube·|u| − ½·softness·u² over lower ≤ u ≤ upper, where the knot is y.
// With a `margin` it is that instead, and the loss is mirrored for the rows with y ≤ 0.
// At softness 0 there is a kink. The solver then sees an envelope, with ½·width·(u − multiplier)²
// in place of the last term (the method of multipliers; Rockafellar, 1976).
class Piecewise final : public Loss {
 public:
  Piecewise(double lower, double upper, double softness, std::optional<double> margin,
            double tube = 0)
      : tube(tube), lower_(lower), upper_(upper), softness_(softness), margin_(margin) {
    is_piecewise = true;
    is_of_residual = !margin;
    is_kinked = softness == 0;
    is_quadratic = lower == -kInfinity && upper == kInfinity && tube == 0;
    may_be_flat = !is_quadratic;
  }

  // A row's knot, the slopes on its two sides, and how far the kink between them is rounded.
  struct Pieces {
    double knot, lower, upper, softness;
  };
  Pieces pieces(double y) const {
    if (!margin_) return {y, lower_, upper_, softness_};
    if (y > 0) return {*margin_, lower_, upper_, softness_};
    return {-*margin_, -upper_, -lower_, softness_};
  }

  void expand(std::span<const Rows> batch) const override {
    expand_each(batch, [*this](const Entries& entries) {
      const auto& [y, z, first, second, rows, at] = entries;
      Vec knot = y, lower = all(lower_), upper = all(upper_);
      if (margin_) {
        knot = y > 0 ? all(*margin_) : all(-*margin_);
        lower = y > 0 ? all(lower_) : all(-upper_), upper = y > 0 ? all(upper_) : all(-lower_);
      }
      const double width = is_kinked ? rows.width : softness_;
      const Vec miss = z - knot;
      Vec free = miss * (1 / width) + (is_kinked ? load(rows.multipliers + at) : Vec{});
      Vec curvature = all(1 / width), beyond = miss;
      if (tube > 0) {
        free = shrink(free, tube / width), beyond = shrink(miss, tube);
        curvature = free == 0 ? Vec{} : curvature;
      }
      const Vec slope = min(max(free, lower), upper);
      Enveloped row{
          {width * slope * (free - slope / 2), slope, free == slope ? curvature : Vec{}}, {}, {}};
      if (is_kinked) {
        row.exact = max(lower * beyond, upper * beyond);
        row.gap = row.exact - slope * (slope > 0 ? miss - tube : miss + tube);
      }
      return row;
    });
  }

  const double tube;  // how far on each side of the knot the loss stays 0

 private:
  double lower_, upper_, softness_;
  std::optional<double> margin_;
};

// log(1 + eᶻ) − yz, by one exponential, with no cancellation however sure the model is.
class Logistic final : public Loss {
 public:
  Logistic() { has_entropy = true; }

  void expand(std::span<const Rows> batch) const override {
    auto odds = [](const Entries& e) { return exp(-abs(e.z)); };
    auto softplus = [](const Entries& e) { return log1p(e.first); };
    auto formula = [](const Entries& e) {
      const Vec likely = 1 / (1 + e.first);
      const Vec unlikely = e.first * likely;
      const Vec wrong = e.z > 0 ? 1 - e.y : e.y;
      return Entropic{{wrong * abs(e.z) + e.second, e.z > 0 ? wrong - unlikely : unlikely - wrong,
                       unlikely * likely}};
    };
    expand_each(batch, formula, odds, softplus);
  }
};

// e^((2 − p)z)/(2 − p) − y·e^((1 − p)z)/(1 − p), whose limits are Poisson (p = 1) and Gamma (2).
class Tweedie final : public Loss {
 public:
  explicit Tweedie(double power) : up_(2 - power), down_(1 - power) { has_entropy = power == 1; }

  void expand(std::span<const Rows> batch) const override {
    auto rising = [up = up_](const Entries& e) { return exp(up * e.z); };
    auto falling = [down = down_](const Entries& e) { return e.y * exp(down * e.z); };
    auto poisson = [](const Entries& e) {
      return Entropic{{e.first - e.y * e.z, e.first - e.y, e.first}};
    };
    auto formula = [up = up_, down = down_](const Entries& e) {
      return Expansion{(up == 0 ? e.z : e.first * (1 / up)) - e.second * (1 / down),
                       e.first - e.second, up * e.first - down * e.second};
    };
    down_ == 0 ? expand_each(batch, poisson, rising) : expand_each(batch, formula, rising, falling);
  }

 private:
  double up_, down_;
};

// (y + θ)·log(1 + eᶻ/θ) − yz: a logistic loss of θ failures and y successes, at z − log θ.
class NegativeBinomial final : public Loss {
 public:
  explicit NegativeBinomial(double theta) : theta_(theta) {}

  void expand(std::span<const Rows> batch) const override {
    const double theta = theta_, shift = std::log(theta_);
    auto odds = [=](const Entries& e) {  // z − log θ would lose digits under a large θ
      return exp(e.z > shift ? -e.z : e.z) * (e.z > shift ? all(theta) : all(1 / theta));
    };
    auto softplus = [](const Entries& e) { return log1p(e.first); };
    auto formula = [=](const Entries& e) {
      const Vec x = e.z - shift;
      const Vec likely = 1 / (1 + e.first);
      const Vec unlikely = e.first * likely;
      return Expansion{(e.y + theta) * e.second + (x > 0 ? theta * x - e.y * shift : -e.y * e.z),
                       x > 0 ? theta * likely - e.y * unlikely : theta * unlikely - e.y * likely,
                       (e.y + theta) * unlikely * likely};
    };
    expand_each(batch, formula, odds, softplus);
  }

 private:
  double theta_;
};

// logsumexp(z) − y·z. The likeliest class is worked out from the others, so that nothing cancels.
class Multinomial final : public Loss {
 public:
  Multinomial() { is_shift_invariant = has_entropy = true; }

  std::unique_ptr<RowHessian> hessian(const Design& X, const Rows& /*rows*/,
                                      Values h) const override {
    return std::make_unique<SoftmaxHessian>(X, std::move(h));
  }

  void expand(std::span<const Rows> batch) const override {
    for (const Rows& rows : batch) {
      Tally tally(rows);
      for (Index i = 0; i < rows.count; i += kWidth) {
        auto z = [&](Index k) { return load(rows.z + k * rows.stride + i); };
        auto y = [&](Index k) { return load(rows.y + k * rows.stride + i); };
        auto odds = [&](Index k) { return rows.curvature + k * rows.out_stride + i; };
        Vec highest = z(0), top{}, rest{}, rest_y{}, behind{};
        for (Index k = 1; k < rows.outputs; ++k) {
          top = z(k) > highest ? all(double(k)) : top, highest = max(highest, z(k));
        }
        for (Index k = 0; k < rows.outputs; ++k) {
          store(odds(k), exp(z(k) - highest));
          rest += top == double(k) ? Vec{} : load(odds(k));
          rest_y += top == double(k) ? Vec{} : y(k);
          behind += y(k) * (highest - z(k));
        }
        const Vec share = 1 / (1 + rest);
        for (Index k = 0; k < rows.outputs; ++k) {
          const Vec chance = load(odds(k)) * share;
          const Vec slope = top == double(k) ? rest_y - rest * share : chance - y(k);
          tally.add(i, k, Entropic{{k ? Vec{} : log1p(rest) + behind, slope, chance}});
        }
      }
      tally.finish();
    }
  }
};

}  // namespace jaxreg
