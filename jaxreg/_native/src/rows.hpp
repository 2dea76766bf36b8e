// A problem on the rows of a design. A batch of them is evaluated in one reading of X.
#pragma once

#include "columns.hpp"
#include "newton_rules.hpp"
#include "rough_products.hpp"

namespace jaxreg {

class RowProblem final : public Problem {
 public:
  // `start` holds coefficients to start from, or is null.
  RowProblem(const Data& data, Columns columns, const Terms& terms, const double* start)
      : Problem(data.loss,
                Penalty(terms, columns.scale, data.outputs, data.X.columns * data.outputs),
                std::move(columns.norms), data.outputs),
        data_(data),
        X_(data.X),
        n_(X_.length),
        weights_(std::move(columns.weights)),
        z_(n_ * outputs) {
    centre = X_.centre, level = data.level;
    worth_factoring = X_.worth_factoring(), rows_read = double(n_);
    threads = data.threads();
    row_cost = X_.row_cost();
    probed = X_.probed();
    if (has_classes()) worth_factoring = std::min(worth_factoring, kLargestSoftmaxFactor);
    least = data.least.empty() ? loss.infimum(weights_.data())
                               : weighted_mean(data.least, [](double x) { return x; });
    if (loss.is_kinked) multipliers_.assign(z_.size(), 0.0), width = 1;
    for (const Index j : columns.idle) {
      for (Index k = 0; k < outputs; ++k) penalty.pin(j * outputs + k, 0);
    }
    choose_intercepts();
    const Index first_intercept = size() - outputs;
    for (Index e = 0; e < first_intercept; ++e) {
      w[e] = penalty.bounds(e).clip(start ? start[e] : 0);
      if (w[e] != 0 && data.fit_intercept) {
        w[first_intercept + e % outputs] -= columns.means[e / outputs] * w[e];
      }
    }
    for (Index e = first_intercept; e < size(); ++e) {
      // Where a shift of z changes nothing, only the differences between the intercepts matter.
      if (!data.fit_intercept || (loss.is_shift_invariant && e + 1 == size())) penalty.pin(e, w[e]);
    }
    if (data.fit_intercept && outputs == 1 && !loss.is_shift_invariant)
      shrinkable = first_intercept;
    set.begin(penalty, w, outputs,
              X_.columns <= 32 ? 0 : X_.columns / (data.shares_hessian ? 2 : 1));
  }

  // Sets z, `sums` and the working set's g, for each problem's w.
  static void evaluate(std::span<RowProblem* const> batch) {
    RowProblem& first = *batch[0];
    const Design& X = first.X_;
    const Index outputs = first.outputs, n = X.length, count = std::ssize(batch) * outputs;
    const Indices joint = batch.size() > 1 ? joint_features(batch) : Indices();
    Indices support;
    const Indices& features = batch.size() > 1 ? joint : first.set.features;
    Values coefficients(features.size() * count);
    for (const Index j : features) {
      double* out = &coefficients[support.size() * count];
      bool is_used = false;
      for (const RowProblem* each : batch) {
        for (Index k = 0; k < outputs; ++k) is_used |= (*out++ = each->w[j * outputs + k]) != 0;
      }
      if (is_used) support.push_back(j);
    }

    for (RowProblem* each : batch) {
      if (each->has_products) each->curvatures_.reset(n, each->sums.curvature);
      each->has_rows_ = first.run() == n;
      each->measure_terms();
    }
    const double columns = double(support.size() + features.size()) + rules::kLossCost;
    const double work = first.run() < n ? double(n * count) * columns : 0;
    const Reading reading = X.sum_panels(work, [&](Index begin, Index end) {
      return read(batch, support, coefficients.data(), features, begin, end);
    });
    for (size_t b = 0; b < batch.size(); ++b) batch[b]->sums = reading.sums[b];
    const double* in = reading.gradients.data();
    for (const Index j : features) {
      for (RowProblem* each : batch) {
        for (Index k = 0; k < outputs; ++k) each->g[j * outputs + k] = *in++;
      }
    }
  }

  // Whether `linearize` is much quicker than an evaluation, and a good guide to one.
  bool repays_products() const {
    return X_.rounded() && n_ > X_.height && outputs == 1 && !loss.is_piecewise &&
           !loss.couples_rows;
  }
  // Adds to each problem's g its Hessian, roughly, times the move of its w `from` another point.
  // The Hessian is that of the last evaluation.
  static void linearize(std::span<RowProblem* const> batch, std::span<const Values* const> from,
                        const Rounded::Products& products) {
    const Indices features = joint_features(batch);
    std::vector<const Rounded::Curvatures*> curvatures;
    for (const RowProblem* each : batch) curvatures.push_back(&each->curvatures_);
    Indices moved;
    Values moves(features.size() * batch.size());
    for (const Index j : features) {
      bool is_moved = false;
      for (size_t b = 0; b < batch.size(); ++b) {
        const double move = batch[b]->set.contains(j) ? batch[b]->w[j] - (*from[b])[j] : 0;
        is_moved |= (moves[moved.size() * batch.size() + b] = move) != 0;
      }
      if (is_moved) moved.push_back(j);
    }
    const Design& X = batch[0]->X_;
    const double work = double(X.length) * double(moves.size());
    const Values changes = X.sum_panels(work, [&](Index begin, Index end) {
      return products.multiply(curvatures, moved, moves.data(), features, begin, end);
    });
    const double* change = changes.data();
    for (const Index j : features) {
      for (RowProblem* each : batch) each->g[j] += each->set.contains(j) * *change++;
    }
  }

  // One Hessian for a whole batch, from its mean curvature.
  static std::shared_ptr<StoredHessian> shared_hessian(std::span<RowProblem* const> batch,
                                                       double damping) {
    RowProblem& first = *batch[0];
    auto mean = [&](auto of) {
      Values total(first.z_.size(), 0.0);
      for (RowProblem* each : batch) axpy(1 / double(batch.size()), of(*each), total);
      return total;
    };
    Team::side_by_side(std::ssize(batch), first.threads, [&](Index b) { batch[b]->keep_rows(); });
    Values h, r, weights, z;
    Sums unused;
    Rows rows = first.rows(0, first.n_, first.z_, nullptr, nullptr, first.n_, unused);
    if (first.loss.couples_rows) {  // then it is the Hessian of the mean problem
      weights = mean([](RowProblem& each) -> const Values& { return each.weights_; });
      z = mean([](RowProblem& each) -> const Values& { return each.z_; });
      rows = first.rows(z, r, h, unused), rows.weights = weights.data();
      first.loss.expand({&rows, 1});
      axpy(damping * first.typical_curvature(), weights, h);
    } else {
      h = mean([](RowProblem& each) -> const Values& { return each.h_; });
      for (RowProblem* each : damping > 0 ? batch : batch.first(0))
        axpy(damping * each->typical_curvature() / double(batch.size()), each->weights_, h);
    }
    return std::make_shared<StoredHessian>(first.loss.hessian(first.X_, rows, h), first.size());
  }

  std::shared_ptr<Hessian> hessian(double damping) override {
    return hessian_at(z_, damped(damping));
  }
  bool repays_rounding() const override {
    if (has_lanes) return true;
    return outputs == 1 && X_.rounded() && X_.length * std::ssize(working) >= kCachedEntries;
  }
  std::shared_ptr<Hessian> rough_hessian(double damping) override {
    Sums unused;
    return loss.hessian(has_lanes ? X_ : *X_.rounded(),
                        rows(0, n_, z_, nullptr, nullptr, n_, unused), damped(damping));
  }
  double rounding() const override { return 2 * kEpsilon * slope(); }
  double close_rounding(Index e) override {
    return 2 * kEpsilon * std::sqrt(X_.squares(e / outputs, &squared_slopes()[e % outputs * n_]));
  }
  void close_roundings(List list, double* out) override {
    weighted_squares(X_, list, outputs, squared_slopes().data(), out);
    for (size_t a = 0; a < list.size(); ++a) out[a] = 2 * kEpsilon * std::sqrt(out[a]);
  }

  Index entries(Index e) const override { return X_.entries(outputs == 1 ? e : e / outputs); }
  void begin_step() override { std::swap(z_, before_), z_.resize(before_.size()); }
  Section along_step(double length) override {
    Values z = before_, move = z_, r, h;
    for (size_t i = 0; i < z.size(); ++i) {
      move[i] = weights_[i] > 0 ? move[i] - z[i] : 0, z[i] += length * move[i];
    }
    const double value = expand(z, r, h).value;
    return {value, dot(r, move)};
  }
  bool stepped_far() const override {
    double move = 0, size = 0;
    for (size_t i = 0; i < z_.size(); ++i) {
      if (weights_[i] == 0) continue;
      move = std::max(move, std::abs(z_[i] - before_[i])), size = std::max(size, std::abs(z_[i]));
    }
    return move > std::max(0.3, 1e-3 * size);
  }
  bool nears_underflow() const override { return loss.nears_underflow(weights_.data(), z_.data()); }
  bool keeps_curvature(Hessian& hessian) override {
    const auto& used = dynamic_cast<const RowHessian&>(hessian);
    Values z = z_, r, h;
    axpy(2, used.dz, z);
    expand(z, r, h);
    return used.is_kept_by(*hessian_at(z, std::move(h)), [&](Index i) {
      return std::abs(used.dz[i]) >
             8 * kEpsilon * (std::abs(z_[i]) + (loss.is_piecewise ? terms : 0));
    });
  }

  double shrinking_cost() override {
    if (loss.is_quadratic) return excess();
    return loss.has_entropy ? sums.pearson : kInfinity;
  }

  // Under a kink, each row that is within the move of its kink pays in proportion to the move.
  double rounding_cost(double moved) override {
    if (!loss.is_kinked) return Problem::rounding_cost(moved);
    constexpr double kLargestKink = 2, kNegligible = 1e-12;
    const double move = std::sqrt(moved / double(outputs)), most = kLargestKink * move;
    if (!(most > kNegligible * sums.exact)) return most * double(outputs);
    double total = -2 * sums.exact;
    for (const double shift : {-move, move}) {
      Values z = z_, r, h;
      for (double& each : z) each += shift;
      total += expand(z, r, h).exact;
    }
    return std::max(total, 0.0);
  }

  void complete_gradient() override {
    keep_rows();
    Values part(X_.columns);
    for (Index k = 0; k < outputs; ++k) {
      X_.moments(&r_[k * n_], part.data(), nullptr);
      for (Index j = 0; j < X_.columns; ++j) g[j * outputs + k] = part[j];
    }
  }

  // From bounds on the gradient, which the next screening then finds ready.
  double rough_lambda_max() override {
    if (penalty.has_groups() || set.is_whole()) return lambda_max();
    keep_rows();
    renew_reference();
    return set.least_lam(bounds_);
  }

  bool screen(double slack, double next_lam) override {
    if (set.is_whole() || !penalty.selects) return false;
    keep_rows();
    const double share = strong_share(penalty.lam, next_lam);
    // With r = factor·reference + rest, the bounds at the reference clear most entries unread.
    double factor = 1, drift = 0;
    Indices suspects;
    if (!reference_.empty()) {
      const double along = dot(r_, reference_);
      factor = std::abs(divide(along, reference_size_));
      drift = std::sqrt(std::max(sums.slope_squares - factor * std::abs(along), 0.0) +
                        1e-12 * sums.slope_squares);
      suspects = set.suspects(bounds_, factor, norms, slack + drift, share * penalty.lam);
    }
    // A group is judged by all its members, so there the bounds must be close, or else read anew.
    const bool is_close =
        suspects.empty() || drift * std::sqrt(double(X_.rows)) <= kCloseDrift * slope();
    const bool renews = reference_.empty() ||
                        (penalty.has_groups() ? !is_close : 5 * std::ssize(suspects) > size());
    const bool reads_suspects = !renews && !penalty.has_groups();
    if (renews) {
      renew_reference();
      factor = 1, drift = 0;
      suspects = set.suspects(bounds_, 1, norms, slack, share * penalty.lam);
    }
    if (reads_suspects) bound(suspects, g);  // which nothing else reads outside the working set
    const bool is_urgent = set.screen(penalty, w, suspects, share, [&](Index e) {
      const bool is_read = reads_suspects || set.contains(e / outputs);
      return (is_read ? std::abs(g[e]) : factor * bounds_[e] + drift * norms[e]) + slack * norms[e];
    });
    for (const Index j : set.arrivals) {
      for (Index k = 0; k < outputs; ++k) g[j * outputs + k] = X_.dot(j, &r_[k * n_], nullptr);
    }
    return is_urgent;
  }

  // The first envelope at a λ is as wide as the loss, or a tenth of that from a warm start.
  void open_envelope() override {
    const bool is_warm = std::ranges::any_of(multipliers_, [](double u) { return u != 0; });
    const double size = std::max(sums.exact, 1e-3 * null_excess);
    width = (size > 0 ? size : 1) * (is_warm ? 0.1 : 1), last_gap_ = 0;
  }
  // It narrows while the gap falls slowly, unless z would then be too coarse to give the slopes.
  void move_envelope() override {
    multipliers_ = unweighted();
    const double coarsest =
        std::sqrt(kEpsilon) *
        weighted_mean({z_.data(), size_t(n_)}, [](double z) { return std::abs(z); });
    if (sums.gap > 0.03 * last_gap_) width = std::min(std::max(width / 5, coarsest), width);
    last_gap_ = sums.gap;
  }

  const Design& design() const { return X_; }
  const Values& weights() const { return weights_; }
  const Values& y() const { return data_.y; }
  const Values& z() const { return z_; }
  double offset(Index row) const { return data_.offset.empty() ? 0 : data_.offset[row]; }
  void set_multipliers(Values slopes) { multipliers_ = std::move(slopes); }

  // Makes it a fold. It gives the linear predictors of these rows of X, less their offset.
  void hold_out(List rows) {
    for (const Index row : rows) {
      for (Index k = 0; k < outputs; ++k) {
        const Index at = k * n_ + X_.place(row);
        held_out_.emplace_back(at, level[k] - offset(at));
      }
    }
  }
  void predict_held_out(double* out) const {
    for (const auto& [at, shift] : held_out_) *out++ = z_[at] + shift;
  }
  // Under an additive loss of one output.
  double held_out_loss(const double* shares) const {
    const Index count = std::ssize(held_out_), size = padded(count);
    Values weights(size, 0.0), y = weights, z = weights, r(size), h(size);
    std::copy_n(shares, count, weights.data());
    for (Index a = 0; a < count; ++a) {
      y[a] = data_.y[held_out_[a].first];
      z[a] = z_[held_out_[a].first];
    }
    Sums total;
    const Rows own{size,     1,       1, size,     size,     weights.data(), y.data(),
                   z.data(), nullptr, 0, r.data(), h.data(), &total};
    loss.expand({&own, 1});
    return total.value;
  }

 private:
  // Beyond this support, conjugate gradients on the classes' blocks beat a factor of the whole.
  static constexpr Index kLargestSoftmaxFactor = 256;
  static constexpr Index kCachedEntries = 1 << 17;  // so many of X are not worth rounding

  // As a share of the gradient of a column of noise.
  static constexpr double kCloseDrift = 0.05;

  // What some rows add to each problem's sums and gradient.
  struct Reading {
    std::vector<Sums> sums;
    Values gradients;
    void operator+=(const Reading& other) {
      for (size_t b = 0; b < sums.size(); ++b) sums[b] += other.sums[b];
      gradients += other.gradients;
    }
  };

  // The loss takes a panel at a time if it can. Its slopes and curvatures are then not kept.
  Index run() const { return loss.is_additive ? X_.height : n_; }

  // From the row `start` to `stop`. `w` has the problems' coefficients on `support`, side by side.
  static Reading read(std::span<RowProblem* const> batch, List support, const double* w,
                      List features, Index start, Index stop) {
    RowProblem& first = *batch[0];
    const Design& X = first.X_;
    const Index outputs = first.outputs, n = X.length, count = std::ssize(batch) * outputs;
    const Index run = first.run();
    std::vector<Sums> sums(batch.size());
    Values gradients(features.size() * count, 0.0), scratch(run < n ? 2 * count * run : 0);
    std::vector<Rows> runs(batch.size());
    std::vector<double*> vectors(count);
    for (Index begin = start; begin < stop; begin += run) {
      const Index end = std::min(begin + run, stop);
      for (Index top = begin; top < end; top += X.height) {
        for (Index l = 0; l < count; ++l) {
          const Index at = l % outputs * n + top;
          vectors[l] = &batch[l / outputs]->z_[at];
          if (first.data_.offset.empty()) {
            std::fill_n(vectors[l], X.panel(top), 0.0);
          } else {
            std::copy_n(&first.data_.offset[at], X.panel(top), vectors[l]);
          }
        }
        X.predict(top, support, w, count, vectors.data());
      }
      for (Index b = 0; b < std::ssize(batch); ++b) {
        RowProblem& each = *batch[b];
        runs[b] = run == n ? each.rows(each.z_, each.r_, each.h_, sums[b])
                           : each.rows(begin, end, each.z_, &scratch[2 * b * outputs * run],
                                       &scratch[(2 * b + 1) * outputs * run], run, sums[b]);
      }
      first.loss.expand(runs);
      for (Index b = 0; b < std::ssize(batch); ++b) {
        if (batch[b]->has_products)
          batch[b]->curvatures_.store(begin, end - begin, runs[b].curvature);
      }
      for (Index top = begin; top < end; top += X.height) {
        for (Index l = 0; l < count; ++l)
          vectors[l] = runs[l / outputs].slope + l % outputs * run + top - begin;
        X.correlate(top, features, vectors.data(), count, gradients.data());
      }
      poll();
    }
    return {std::move(sums), std::move(gradients)};
  }

  static Indices joint_features(std::span<RowProblem* const> batch) {
    std::vector<char> is_wanted(batch[0]->X_.columns, false);
    for (const RowProblem* each : batch) {
      for (const Index j : each->set.features) is_wanted[j] = true;
    }
    return flagged(is_wanted);
  }

  const Values& squared_slopes() {
    if (squares_.empty() || squares_of_ != sums.slope_squares) {
      squares_ = unweighted(), squares_of_ = sums.slope_squares;
      for (size_t i = 0; i < r_.size(); ++i) squares_[i] *= r_[i];
    }
    return squares_;
  }

  // Over the rows of the output k, and of those after it if `values` goes on.
  template <class Map>
  double weighted_mean(std::span<const double> values, Map map, Index k = 0) const {
    const double* const weights = &weights_[k * n_];
    double total = 0;
    for (size_t i = 0; i < values.size(); ++i)
      total += weights[i] > 0 ? weights[i] * map(values[i]) : 0;
    return total;
  }

  // The best of the intercepts that the usual links would give, whatever the loss is.
  void choose_intercepts() {
    std::vector<Values> guesses(data_.fit_intercept ? (loss.is_of_residual ? 2 : 4) : 1,
                                Values(outputs, 0.0));
    if (!data_.intercepts.empty()) guesses = {data_.intercepts};
    for (Index k = 0; k < outputs; ++k) {
      auto part = [&](const Values& values) { return std::span(&values[k * n_], size_t(n_)); };
      double shift = 0, exposure = 0;
      if (!data_.offset.empty()) {
        const auto offset = part(data_.offset);
        shift = weighted_mean(offset, [](double x) { return x; }, k);
        Vec total{};
        for (Index i = 0; i < n_; i += kWidth) {
          total += load(&weights_[k * n_ + i]) * exp(min(load(&offset[i]) - shift, all(700)));
        }
        exposure = shift + std::log(sum(total));
        offset_size += weighted_mean(offset, [](double x) { return std::abs(x); }, k);
      }
      if (!data_.fit_intercept || !data_.intercepts.empty()) continue;
      const double mean = weighted_mean(part(data_.y), [](double y) { return y; }, k);
      const double usual[] = {-shift, mean - shift, std::log(mean) - exposure,
                              std::log(mean) - std::log1p(-mean) - shift};
      for (size_t c = 0; c < guesses.size(); ++c) guesses[c][k] = usual[c];
    }
    double best = kInfinity;
    for (const Values& guess : guesses) {
      if (!std::isfinite(std::reduce(guess.begin(), guess.end()))) continue;
      for (Index k = 0; k < outputs; ++k) std::fill_n(&z_[k * n_], n_, guess[k]);
      if (!data_.offset.empty()) axpy(1, data_.offset, z_);
      sums = expand(z_, r_, h_);
      if (!(exact_loss() < best)) continue;
      best = exact_loss(), null_excess = excess();
      std::ranges::copy(guess, w.end() - outputs);
    }
  }

  Rows rows(Index begin, Index end, const Values& z, double* r, double* h, Index stride,
            Sums& into) const {
    const double* multipliers = loss.is_kinked ? &multipliers_[begin] : nullptr;
    const Index columns = std::ssize(data_.y) / n_;
    return {end - begin, outputs, columns, n_, stride, &weights_[begin], &data_.y[begin], &z[begin],
            multipliers, width,   r,       h,  &into};
  }
  Rows rows(const Values& z, Values& r, Values& h, Sums& into) const {
    r.resize(z.size()), h.resize(z.size());
    return rows(0, n_, z, r.data(), h.data(), n_, into);
  }
  Sums expand(const Values& z, Values& r, Values& h) const {
    Sums total;
    const Rows all_rows = rows(z, r, h, total);
    loss.expand({&all_rows, 1});
    poll();
    return total;
  }
  std::unique_ptr<RowHessian> hessian_at(const Values& z, Values h) const {
    Sums unused;
    return loss.hessian(X_, rows(0, n_, z, nullptr, nullptr, n_, unused), std::move(h));
  }
  void keep_rows() {
    if (!std::exchange(has_rows_, true)) expand(z_, r_, h_);
  }

  double typical_curvature() const {
    const double typical = divide(sums.slope_squares, sums.size * double(outputs));
    return loss.is_kinked ? 1 / width : typical > 0 ? typical : 1;
  }
  Values damped(double damping) {
    keep_rows();
    Values h = h_;
    // The outputs of a user's loss may each have units of their own.
    const Values slopes = loss.reads_whole_rows && outputs > 1 ? unweighted() : Values();
    for (Index at = 0; at < std::ssize(h); at += n_) {
      const double own = slopes.empty() ? 0 : divide(dot(&slopes[at], &r_[at], n_), sums.size);
      axpy(damping * (own > 0 ? own : typical_curvature()), &weights_[at], &h[at], n_);
    }
    return h;
  }

  // Each row's slope, without its weight.
  Values unweighted() {
    keep_rows();
    Values slopes(r_.size());
    for (size_t i = 0; i < r_.size(); ++i) slopes[i] = divide(r_[i], weights_[i]);
    return slopes;
  }

  void renew_reference() {
    reference_ = unweighted();
    reference_size_ = sums.slope_squares;
    bounds_.resize(size());
    for (const Index e : working) bounds_[e] = std::abs(g[e]) + rounding() * norms[e];
    Indices outside(X_.columns);
    Index count = 0;
    for (Index j = 0; j < X_.columns; ++j) outside[count] = j, count += !set.contains(j);
    Values part(count);
    for (Index k = 0; k < outputs; ++k) {
      X_.bound(List(outside).first(count), &r_[k * n_], part.data());
      for (Index a = 0; a < count; ++a) bounds_[outside[a] * outputs + k] = part[a];
    }
  }
  // Sets out[e] ≥ |g[e]| for each of `list`.
  void bound(List list, Values& out) const {
    Values part;
    by_output(list, outputs, [&](Index k, List features, auto place) {
      part.resize(features.size());
      X_.bound(features, &r_[k * n_], part.data());
      for (Index a = 0; a < std::ssize(part); ++a) out[list[place(a)]] = part[a];
    });
  }

  const Data& data_;
  const Design& X_;
  const Index n_;
  Values weights_, z_, before_, multipliers_;
  Values reference_, bounds_;  // the slopes at the last full screening, and its bounds on |g|
  Values r_, h_;               // each row's weighted slope and curvature, current if `has_rows_`
  Values squares_;
  std::vector<std::pair<Index, double>> held_out_;  // places in z, and what to add there
  Rounded::Curvatures curvatures_;                  // if it `has_products`
  bool has_rows_ = false;
  double last_gap_ = 0, squares_of_ = 0, reference_size_ = 0;
};

}  // namespace jaxreg
