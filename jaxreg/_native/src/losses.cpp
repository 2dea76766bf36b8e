// The losses, as Python makes them.
#include <nanobind/stl/vector.h>

#include "arrays.hpp"
#include "cox.hpp"
#include "ordinal.hpp"

namespace jaxreg {
namespace {

// A user's loss. expand(y, z) takes arrays of the shape (columns or outputs, rows), and gives the
// values, slopes and curvatures, as (3, outputs, rows). If the outputs make one loss, then
// couple(y, z) gives the rest of the rows' Hessians, as (outputs, outputs, rows).
class Callback final : public Loss {
 public:
  Callback(nb::callable expand, Maybe<nb::callable> couple)
      : expand_(std::move(expand)), couple_(std::move(couple)) {
    is_additive = false, may_be_flat = true, reads_whole_rows = couple_.has_value();
  }

  void expand(std::span<const Rows> batch) const override {
    const nb::gil_scoped_acquire lock;
    const Index n = batch[0].count, outputs = batch[0].outputs, total = n * std::ssize(batch);
    const auto result = call(expand_, batch);
    require_shape(result, {3, outputs, total}, "the loss's expansion");
    for (Index b = 0; b < std::ssize(batch); ++b) {
      Tally tally(batch[b]);
      for (Index k = 0; k < outputs; ++k) {
        for (Index i = 0; i < n; i += kWidth) {
          auto part = [&](Index order) {
            return load(result.data() + (order * outputs + k) * total + b * n + i);
          };
          const Vec second = part(2);  // a concave row counts as a flat one
          tally.add(i, k,
                    Expansion{part(0), part(1), second > 0 && second < kInfinity ? second : Vec{}});
        }
      }
      tally.finish();
    }
  }

  std::unique_ptr<RowHessian> hessian(const Design& X, const Rows& rows, Values h) const override {
    if (!couple_ || rows.outputs == 1) return Loss::hessian(X, rows, std::move(h));
    const nb::gil_scoped_acquire lock;
    const auto result = call(*couple_, {&rows, 1});
    require_shape(result, {rows.outputs, rows.outputs, rows.count}, "the loss's Hessians");
    Values cross(result.size());
    for (size_t a = 0; a < cross.size(); ++a)
      cross[a] = rows.weights[a % rows.count] * result.data()[a];
    return std::make_unique<CrossHessian>(X, std::move(h), std::move(cross));
  }

 private:
  // The problems' rows go one after another.
  static In<3> call(const nb::callable& function, std::span<const Rows> batch) {
    const Index n = batch[0].count, total = n * std::ssize(batch);
    auto joined = [&](Index columns, const double* Rows::* values) {
      nb::object array =
          nb::module_::import_("numpy").attr("empty")(nb::make_tuple(columns, total));
      double* out = nb::cast<Out<2>>(array).data();
      for (Index k = 0; k < columns; ++k) {
        for (const Rows& rows : batch) out = std::copy_n(rows.*values + k * rows.stride, n, out);
      }
      return array;
    };
    return nb::cast<In<3>>(
        function(joined(batch[0].columns, &Rows::y), joined(batch[0].outputs, &Rows::z)));
  }

  nb::callable expand_;
  Maybe<nb::callable> couple_;
};

using Numbers = Array<const Index, 1>;

void make_cox(Cox* self, const Numbers& first, const Numbers& last, const Numbers& event,
              const Numbers& block, bool is_efron) {
  new (self) Cox(RiskSets(flat(first), flat(last), flat(event), flat(block)), is_efron);
}

// measure(weights, z) for each row of `predictors`. Both of its arguments are padded.
template <class Measure>
auto tabulate(Index rows, const In<1>& weights, const In<2>& predictors, Measure measure) {
  std::vector<decltype(measure(nullptr, nullptr))> found(predictors.shape(0));
  require_shape(weights, {rows}, "weights");
  require_shape(predictors, {std::ssize(found), rows}, "z");
  in_background(nb::none(), [&](Index& /*solved*/) {
    Values v(padded(rows), 0.0), z(v);
    std::copy_n(weights.data(), rows, v.begin());
    for (size_t k = 0; k < found.size(); ++k, poll()) {
      std::copy_n(predictors.data() + k * rows, rows, z.begin());
      found[k] = measure(v.data(), z.data());
    }
  });
  return found;
}

std::vector<double> deviances(const Cox& loss, const In<1>& weights, const In<2>& predictors) {
  Maybe<double> least;
  return tabulate(loss.sets.rows, weights, predictors, [&](const double* v, const double* z) {
    if (!least) least = loss.infimum(v);
    return 2 * (loss.value(v, z) - *least);
  });
}

std::vector<double> concordances(const Cox& loss, const In<1>& weights, const In<2>& predictors) {
  return tabulate(loss.sets.rows, weights, predictors,
                  [&](const double* v, const double* z) { return loss.sets.concordance(v, z); });
}

auto best_cuts(const Ordinal& loss, const In<1>& weights, const In<2>& predictors) {
  return tabulate(loss.levels.rows(), weights, predictors, [&](const double* v, const double* z) {
    const Cuts cuts(loss.levels, v, z);
    std::vector<double> found(cuts.at.begin() + 1, cuts.at.end() - 1);
    for (double& cut : found) cut += cuts.centre;
    return found;
  });
}

// Each row's slope and curvature. All the arrays have the shape (outputs, padded rows).
void expand_rows(const Loss& loss, const In<2>& y, const In<2>& z, const Out<2>& slope,
                 const Out<2>& curvature) {
  const Index outputs = Index(z.shape(0)), rows = Index(z.shape(1));
  require(rows == padded(rows) && !loss.is_kinked && loss.is_additive, "z");
  require_shape(y, {outputs, rows}, "y");
  require_shape(slope, {outputs, rows}, "the slopes");
  require_shape(curvature, {outputs, rows}, "the curvatures");
  const Values weights(z.size(), 1.0);
  Sums sums;
  const Rows all{.count = rows,
                 .outputs = outputs,
                 .columns = outputs,
                 .stride = rows,
                 .out_stride = rows,
                 .weights = weights.data(),
                 .y = y.data(),
                 .z = z.data(),
                 .multipliers = nullptr,
                 .width = 0,
                 .slope = slope.data(),
                 .curvature = curvature.data(),
                 .sums = &sums};
  loss.expand({&all, 1});
}

}  // namespace
}  // namespace jaxreg

void bind_losses(nb::module_& module) {
  using namespace jaxreg;
  const auto any = nb::arg();
  const auto maybe = nb::arg().none();
  nb::class_<Loss>(module, "Loss").def("expand", expand_rows);
  module.def("padded", padded);
  nb::class_<Piecewise, Loss>(module, "Piecewise")
      .def(nb::init<double, double, double, Maybe<double>, double>(), any, any, any, maybe, any);
  nb::class_<Logistic, Loss>(module, "Logistic").def(nb::init<>());
  nb::class_<Multinomial, Loss>(module, "Multinomial").def(nb::init<>());
  nb::class_<Tweedie, Loss>(module, "Tweedie").def(nb::init<double>());
  nb::class_<NegativeBinomial, Loss>(module, "NegativeBinomial").def(nb::init<double>());
  nb::class_<Callback, Loss>(module, "Callback")
      .def(nb::init<nb::callable, Maybe<nb::callable>>(), any, maybe);
  nb::class_<Ordinal, Loss>(module, "Ordinal")
      .def("__init__", [](Ordinal* self, const Numbers& codes) { new (self) Ordinal(flat(codes)); })
      .def("cuts", best_cuts);
  nb::class_<Cox, Loss>(module, "Cox")
      .def("__init__", make_cox)
      .def("deviances", deviances)
      .def("concordances", concordances);
}
