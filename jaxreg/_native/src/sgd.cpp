// An epoch of the scikit-learn SGD estimators. The twin of sklearn/_epochs.py.
//
// A step is w ← max(1 − η·l2, 0)·w − η·weight·loss′·x, and then the cumulative L1 shrinkage of
// Tsuruoka, Tsujii and Ananiadou (2009).
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <utility>
#include <vector>

namespace nb = nanobind;
using namespace nb::literals;

namespace {

template <class T, int axes = 1>
using Array = nb::ndarray<T, nb::ndim<axes>, nb::c_contig, nb::device::cpu>;

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Releases the GIL, and takes it back now and then so that Ctrl-C can act.
class Interruptible {
 public:
  void spend(size_t entries) {
    if ((spent_ += entries + 16) < (1 << 22)) return;
    spent_ = 0;
    nb::gil_scoped_acquire held;
    if (PyErr_CheckSignals()) throw nb::python_error();
  }

 private:
  nb::gil_scoped_release released_;
  size_t spent_ = 0;
};

struct Tangent {
  double value, slope;
};
using Loss = Tangent (*)(double y, double z, double epsilon);

Tangent hinge(double y, double z, double knot) {
  return y * z <= knot ? Tangent{knot - y * z, -y} : Tangent{};
}

Tangent outside(double y, double z, double epsilon) {
  const double beyond = std::abs(z - y) - epsilon;
  return beyond <= 0 ? Tangent{} : Tangent{beyond, std::copysign(1.0, z - y)};
}

Tangent squared(Tangent of) { return {of.value * of.value, 2 * of.value * of.slope}; }

Tangent huber(double y, double z, double epsilon) {
  const double slope = std::clamp(z - y, -epsilon, epsilon);
  return {slope * (z - y - slope / 2), slope};
}

Tangent logistic(double y, double z, double) {
  const double odds = std::exp(-std::abs(z));
  return {std::max(-y * z, 0.0) + std::log1p(odds), -y * (y * z > 0 ? odds : 1) / (1 + odds)};
}

Tangent modified_huber(double y, double z, double) {
  return y * z < -1 ? Tangent{-4 * y * z, -4 * y} : squared(hinge(y, z, 1));
}

Loss loss_named(const std::string& name) {
  if (name == "squared_error") return [](auto y, auto z, auto) { return huber(y, z, INFINITY); };
  if (name == "huber") return huber;
  if (name == "epsilon_insensitive") return outside;
  if (name == "squared_epsilon_insensitive") {
    return [](auto y, auto z, auto epsilon) { return squared(outside(y, z, epsilon)); };
  }
  if (name == "hinge") return [](auto y, auto z, auto) { return hinge(y, z, 1); };
  if (name == "perceptron") return [](auto y, auto z, auto) { return hinge(y, z, 0); };
  if (name == "squared_hinge") return [](auto y, auto z, auto) { return squared(hinge(y, z, 1)); };
  if (name == "log_loss") return logistic;
  require(name == "modified_huber", "the loss is unknown");
  return modified_huber;
}

// The coefficients, their sums over the averaged steps, and the L1 shrinkage that they have had.
struct Model {
  size_t features;
  double *w, *total, *paid;
  double l1, l2, owed, objective = 0;

  double penalty(double value) const { return l1 * std::abs(value) + l2 / 2 * value * value; }
};

struct Step {
  double decay, move, shrinkage;
  bool is_averaged;
};

double shrink(double w, double owed, double& paid) {
  const double sign = std::copysign(1.0, w);
  const double shrunk = w == 0 ? 0 : sign * std::max(sign * w - owed - sign * paid, 0.0) + 0.0;
  paid += shrunk - w;
  return shrunk;
}

template <class Real>
class DenseRows {
 public:
  DenseRows(Model& model, const Real* X) : model_(model), X_(X), penalties_(model.features) {}

  size_t visit(size_t row, size_t next) {
    const size_t features = model_.features;
    for (size_t j = 0; j < std::min<size_t>(features, 256); j += 64 / sizeof(Real)) {
      __builtin_prefetch(X_ + next * features + j);
    }
    x_ = X_ + row * features;
    return features;
  }

  double predict() const { return std::transform_reduce(x_, x_ + model_.features, model_.w, 0.0); }

  void update(Step step) {
    model_.owed += step.shrinkage;
    const Model m = model_;  // a copy, which the stores below cannot alias
    for (size_t j = 0; j < m.features; ++j) {
      penalties_[j] += m.penalty(m.w[j]);
      m.w[j] = step.decay * m.w[j] + step.move * x_[j];
    }
    for (size_t j = 0; step.is_averaged && j < m.features; ++j) m.total[j] += m.w[j];
    for (size_t j = 0; m.l1 > 0 && j < m.features; ++j) m.w[j] = shrink(m.w[j], m.owed, m.paid[j]);
  }

  void finish() { model_.objective += std::reduce(penalties_.begin(), penalties_.end()); }

 private:
  Model& model_;
  const Real *X_, *x_ = nullptr;
  std::vector<double> penalties_;
};

// The same iterates, at the cost of a row's non-zeros. While no row moves a coefficient, its size
// is scale·max(key − drift, 0), for a scale and a drift that all share. So w holds signed keys, and
// a coefficient's part in the objective and the mean is made up later, from running sums.
template <class Real, class Index>
class SparseRows {
 public:
  SparseRows(Model& model, Array<const Real> values, Array<const Index> columns,
             const int64_t* starts)
      : model_(model),
        values_(values.data()),
        columns_(columns.data()),
        starts_(starts),
        entries_(values.size()),
        since_(model.features),
        history_{{.owed = model.owed}} {}

  size_t visit(size_t row, size_t next) {
    first_ = starts_[row], last_ = starts_[row + 1];
    require(first_ <= last_ && last_ <= entries_, "X has a row that lies outside its entries");
    for (size_t k = starts_[next]; k < std::min<size_t>(starts_[next + 1], entries_); k += 8) {
      __builtin_prefetch(values_ + k), __builtin_prefetch(columns_ + k);
    }
    return last_ - first_;
  }

  double predict() const {
    const Moment& now = history_.back();
    double z = 0;
    for (size_t k = first_; k < last_; ++k) {
      require(size_t(columns_[k]) < model_.features, "X has a column index out of range");
      const double key = model_.w[columns_[k]];
      z += values_[k] * std::copysign(std::max(std::abs(key) - now.drift, 0.0), key);
    }
    return now.scale * z;
  }

  void update(Step step) {
    // Starting afresh keeps the sums accurate and the history short.
    spent_ += last_ - first_ + 16;
    if (history_.back().scale * step.decay < 1e-3 || spent_ > 16 * model_.features + 4096) {
      restart(std::exchange(step.decay, 1));
    }
    history_.push_back(after(history_.back(), step));
    if (step.move != 0) model_.l1 > 0 ? move_and_shrink(step) : move(step);
  }

  void finish() { restart(1); }

 private:
  static constexpr size_t kMoving = -1;

  // The sums are over earlier steps, as polynomials in the key of a coefficient that is not 0.
  struct Moment {
    double scale = 1, drift = 0, owed = 0, penalty[3] = {}, total[2] = {};
  };

  Moment after(Moment moment, Step step) const {
    const double offset = moment.scale * moment.drift;
    moment.penalty[0] += offset * (model_.l2 / 2 * offset - model_.l1);
    moment.penalty[1] += moment.scale * (model_.l1 - model_.l2 * offset);
    moment.penalty[2] += moment.scale * moment.scale * model_.l2 / 2;
    moment.scale *= step.decay;
    moment.total[0] -= step.is_averaged * moment.scale * moment.drift;
    moment.total[1] += step.is_averaged * moment.scale;
    moment.drift += step.shrinkage / moment.scale;
    moment.owed += step.shrinkage;
    return moment;
  }

  // Without L1, the final key is counted from the start, less what each change came too late for.
  void move(Step step) {
    const Moment &next = history_.back(), &now = (&next)[-1];
    const double length = step.move / next.scale, missed = now.total[1];
    double growth = 0;
    for (size_t k = first_; k < last_; ++k) {
      const size_t j = columns_[k];
      const double change = length * values_[k];
      growth += change * (2 * model_.w[j] + change);
      model_.w[j] += change;
      if (missed != 0) model_.total[j] -= change * missed;
    }
    model_.objective -= growth * next.penalty[2];
  }

  void move_and_shrink(Step step) {
    const size_t now = history_.size() - 2;
    const Moment next = history_.back();
    for (size_t k = first_; k < last_; ++k) {
      const size_t j = columns_[k];
      if (since_[j] != kMoving) {  // a row may name a column twice
        const double w = catch_up(j, now);
        model_.objective += model_.penalty(w);
        model_.w[j] = step.decay * w, since_[j] = kMoving;
      }
      model_.w[j] += step.move * values_[k];
    }
    for (size_t k = first_; k < last_; ++k) {
      const size_t j = columns_[k];
      if (since_[j] != kMoving) continue;
      if (step.is_averaged) model_.total[j] += model_.w[j];
      const double w = shrink(model_.w[j], next.owed, model_.paid[j]);
      const double key = std::abs(w) / next.scale + next.drift;
      model_.w[j] = key <= next.drift ? 0 : std::copysign(key, w), since_[j] = now + 1;
    }
  }

  // Accounts for the steps that coefficient j has missed, and gives its value.
  double catch_up(size_t j, size_t now) {
    const double key = std::abs(model_.w[j]), sign = std::copysign(1.0, model_.w[j]);
    if (key == 0) return 0;
    const Moment *from = &history_[since_[j]], *to = &history_[now];
    const bool has_vanished = from != to && key <= to->drift;
    if (has_vanished) {
      to = std::partition_point(from + 1, to, [=](const Moment& at) { return at.drift < key; });
      model_.paid[j] = -sign * (to[-1].owed + to->scale * (key - to[-1].drift));
    } else if (model_.l1 > 0) {
      model_.paid[j] = -sign * to->owed;
    }
    const auto term = [=](int power) { return to->penalty[power] - from->penalty[power]; };
    model_.objective += term(0) + key * (term(1) + key * term(2));
    if (const double weight = to->total[1] - from->total[1]) {
      model_.total[j] += sign * (to->total[0] - from->total[0] + key * weight);
    }
    return has_vanished ? 0 : sign * to->scale * (key - to->drift);
  }

  // Turns keys into values, and applies the next step's decay, which may be too strong to defer.
  void restart(double decay) {
    for (size_t j = 0; j < model_.features; ++j) {
      const double w = catch_up(j, history_.size() - 1);
      model_.objective += model_.penalty(w) - model_.penalty(decay * w);
      model_.w[j] = decay * w, since_[j] = 0;
    }
    model_.owed = history_.back().owed;
    history_ = {{.owed = model_.owed}}, spent_ = 0;
  }

  Model& model_;
  const Real* values_;
  const Index* columns_;
  const int64_t* starts_;
  size_t entries_, first_ = 0, last_ = 0, spent_ = 0;
  std::vector<size_t> since_;
  std::vector<Moment> history_;
};

// All that an epoch needs but X. The rows of `state` are w, mean and paid, with the intercept last.
struct Epoch {
  std::string loss_name;
  std::array<double, 8> settings;
  Array<double, 2> state;
  double t, owed;
  Array<const double> y, weights;
  Array<const int64_t> order;

  // Updates `state` in place, and returns the new `owed` and the objective.
  template <class Rows, class... Parts>
  std::array<double, 2> run(size_t n_rows, size_t features, const Parts&... X) const {
    const auto [rate, delay, power, l1, l2, epsilon, has_intercept, average_from] = settings;
    const Loss loss = loss_named(loss_name);
    const size_t steps = order.size(), width = features + 1;
    require(state.shape(0) == 3 && state.shape(1) == width && width, "the state does not fit X");
    require(y.size() == n_rows && weights.size() == n_rows, "y or the weights do not fit X");
    require(rate >= 0 && l1 >= 0 && l2 >= 0 && epsilon >= 0, "a setting is negative");
    require(std::all_of(order.data(), order.data() + steps, [=](size_t i) { return i < n_rows; }),
            "the order has a row out of range");
    if (steps == 0) return {owed, 0};

    Model model{features, &state(0, 0), &state(1, 0), &state(2, 0), l1, l2, owed};
    Rows rows(model, X...);
    Interruptible work;
    const double last = t + double(steps - 1);  // until the mean starts, it is the latest iterate
    double& intercept = model.w[features];
    for (size_t j = 0; j < width; ++j) model.total[j] *= std::max(t - average_from, 0.0);
    for (size_t i = 0; i < steps; ++i) {
      const size_t row = order(i), next = order(std::min(i + 4, steps - 1));
      __builtin_prefetch(&y(next)), __builtin_prefetch(&weights(next));
      work.spend(rows.visit(row, next));
      const double now = t + double(i), age = delay + now;
      const double eta = rate / (power == 0 ? 1 : power == 1 ? age : std::pow(age, power));
      const auto [value, slope] = loss(y(row), rows.predict() + intercept, epsilon);
      const Step step{std::max(1 - eta * l2, 0.0),
                      -eta * weights(row) * std::clamp(slope, -1e12, 1e12), eta * l1,
                      now >= std::min(average_from, last)};
      if (step.decay < 1) work.spend(size_t((1 - step.decay) * features));  // decay forces restarts
      rows.update(step);
      model.objective += value;
      intercept += has_intercept * step.move;
      if (step.is_averaged) model.total[features] += intercept;
    }
    rows.finish();
    for (size_t j = 0; j < width; ++j) model.total[j] /= std::max(last - average_from + 1, 1.0);
    return {model.owed, model.objective};
  }
};

template <class Real>
auto on_dense(const Epoch& epoch, Array<const Real, 2> X) {
  return epoch.run<DenseRows<Real>>(X.shape(0), X.shape(1), X.data());
}

template <class Real, class Index>
auto on_sparse(const Epoch& epoch, Array<const Real> values, Array<const Index> columns,
               Array<const int64_t> starts, size_t features) {
  require(values.size() == columns.size() && starts.size() > 0, "X is not a valid CSR matrix");
  return epoch.run<SparseRows<Real, Index>>(starts.size() - 1, features, values, columns,
                                            starts.data());
}

// The twin of sklearn/_shuffle.py: Fisher–Yates, driven by Marsaglia's xorshift.
void shuffle(Array<int64_t> rows, uint32_t state) {
  Interruptible work;
  for (size_t i = 0; i + 1 < rows.size(); ++i) {
    work.spend(0);
    state ^= state << 13, state ^= state >> 17, state ^= state << 5;
    std::swap(rows(i), rows(i + (state & 0x7FFFFFFF) % (rows.size() - i)));
  }
}

}  // namespace

void bind_sgd(nb::module_& module) {
  nb::class_<Epoch> epoch(module, "SgdEpoch");
  epoch.def(nb::init<std::string, std::array<double, 8>, Array<double, 2>, double, double,
                     Array<const double>, Array<const double>, Array<const int64_t>>(),
            "loss"_a, "settings"_a, "state"_a.noconvert(), "t"_a, "owed"_a, "y"_a, "weights"_a,
            "order"_a);
  const auto dense = [&](auto run) { epoch.def("on_dense", run, "X"_a.noconvert()); };
  dense(on_dense<double>), dense(on_dense<float>);
  const auto sparse = [&](auto run) {
    epoch.def("on_sparse", run, "values"_a.noconvert(), "columns"_a.noconvert(), "starts"_a,
              "features"_a);
  };
  sparse(on_sparse<double, int32_t>), sparse(on_sparse<double, int64_t>);
  sparse(on_sparse<float, int32_t>), sparse(on_sparse<float, int64_t>);
  module.def("sgd_shuffle", shuffle, "rows"_a.noconvert(), "seed"_a);
  module.def("sgd_slope", [](const std::string& loss, double y, double z, double epsilon) {
    require(epsilon >= 0, "a setting is negative");
    return loss_named(loss)(y, z, epsilon).slope;
  });
}
