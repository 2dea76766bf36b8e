// The linear models' entry from Python. Every shape is checked here, so that nothing else has to.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "arrays.hpp"
#include "dense.hpp"
#include "operator.hpp"
#include "path.hpp"
#include "sparse.hpp"
#include "structured/structure.hpp"

namespace jaxreg {
namespace {

// l1, l2, lower, upper[, start, stop, rate] as rows; then each entry's group, and their weights.
using Form = std::tuple<In<2>, Maybe<Array<const Index, 1>>, Maybe<In<1>>>;

Terms read_terms(const Form& form, Index size) {
  const auto& [rows, groups, weights] = form;
  const bool is_tapered = rows.shape(0) == 7;
  require_shape(rows, {is_tapered ? 7 : 4, size}, "the penalty");
  require_shape(groups, {size}, "groups");
  require(groups.has_value() == weights.has_value() && !(groups && is_tapered), "groups");
  if (groups && weights) require_below(flat(*groups), -1, Index(weights->size()), "groups");
  auto row = [&, first = rows.data()](Index k) {
    return k < 4 || is_tapered ? first + k * size : nullptr;
  };
  return {row(0), row(1),       row(2),
          row(3), row(4),       row(5),
          row(6), data(groups), weights ? flat(*weights) : std::span<const double>()};
}

struct Request {
  In<1> lams;  // with none, only the null model is fitted
  double tol;
  Index max_steps;
  bool is_single;
  std::shared_ptr<const Structure> structure;  // or null, if the form is the whole penalty
  nb::object report;

  void check(Index coefficients) const {
    require(std::ranges::all_of(flat(lams), [](double lam) { return lam >= 0; }), "lams");
    if (!structure) return;
    require(!structure->block || structure->block->size == coefficients, "the penalty's block");
    for (const Composed& term : structure->terms)
      require(term.map.columns() == coefficients, "the penalty's map");
  }
};

// Where one problem's path goes. The summary has a row for each λ: the value, the residual, the
// status, the steps, the multiplier, and then the intercepts. Coefficients must start as zeros.
struct Results {
  using Strided = nb::ndarray<double, nb::ndim<2>, nb::device::cpu>;
  static constexpr Index kNumbers = 5;  // before the intercepts

  Out<2> summary;
  Maybe<Strided> coef;
  Maybe<Array<const Index, 1>> held_out;
  Maybe<Out<3>> predictor;  // (λ, held-out rows, outputs)
  Maybe<In<1>> shares;      // or else the held-out rows' weights,
  Maybe<Out<1>> losses;     // for their mean loss at each λ

  void check(const Request& request, Index features, Index outputs, Index rows) const {
    const Index count = Index(request.lams.size());
    require_shape(summary, {count, kNumbers + outputs}, "summary");
    require_shape(coef, {count, features * outputs}, "coef");
    require(held_out.has_value() == (predictor || losses), "predictor");
    require(shares.has_value() == losses.has_value() && !(losses && outputs > 1), "losses");
    if (!held_out) return;
    require_below(flat(*held_out), 0, rows, "held_out");
    require_shape(predictor, {count, Index(held_out->size()), outputs}, "predictor");
    require_shape(shares, {Index(held_out->size())}, "shares");
    require_shape(losses, {count}, "losses");
  }

  template <class Kind>
  void record(Index k, const Kind& problem, const Ending& ending) const {
    const std::array<double, kNumbers> numbers{ending.value, ending.residual, double(ending.status),
                                               double(ending.steps), ending.multiplier};
    double* out = std::ranges::copy(numbers, summary.data() + k * (kNumbers + problem.outputs)).out;
    for (Index output = 0; output < problem.outputs; ++output)
      *out++ = problem.intercept(output).first;
    if (coef) {
      const Index size = Index(coef->shape(1));
      for (const Index e : problem.working) {
        if (e < size && problem.w[e] != 0) (*coef)(k, e) = problem.w[e];
      }
    }
    if constexpr (std::is_same_v<Kind, RowProblem>) {
      if (predictor) problem.predict_held_out(predictor->data() + k * predictor->stride(0));
      if (losses) (*losses)(k) = problem.held_out_loss(data(shares));
    }
  }
};

// The engine's one loop along λ. solve(λ, next λ) takes all the problems to their solutions, and
// ending(b) says how one of them ended.
template <class Kind, class Solve, class Ended>
void follow(const std::vector<Kind*>& problems, const Results* results, const Request& request,
            Index& solved, Solve solve, Ended ending) {
  const auto lams = flat(request.lams);
  for (Index k = 0, last = std::ssize(lams) - 1; k <= last; ++k) {
    solve(lams[k], lams[std::min(k + 1, last)]);
    Team::side_by_side(std::ssize(problems), problems[0]->threads,
                       [&](Index b) { results[b].record(k, *problems[b], ending(b)); });
    solved += std::ssize(problems);
  }
}

template <class Kind>
Scales run(std::vector<Kind*> problems, const Results* results, const Request& request,
           const Settings& settings, Index& solved) {
  for (Kind* problem : problems) problem->is_single = request.is_single;
  Path<Kind> path(problems, settings);
  if (request.lams.size()) {
    path.begin(flat(request.lams)[0]);
    follow(problems, results, request, solved, std::bind_front(&Path<Kind>::solve_at, &path),
           std::bind_front(&Path<Kind>::ending, &path));
    return {};
  }
  path.fit_null_model();
  Kind& p = *problems[0];
  double freedom = 0;
  for (Index e = 0; e < p.size(); ++e) freedom += divide(square(p.norms[e]), p.penalty.l2(e));
  return {p.lambda_max(), stiff_lam(p, freedom)};
}

// The same for one problem, under a penalty with a structure.
template <class Kind>
Scales run_structured(Kind* problem, const Terms& terms, const Values& scale, bool shares_hessian,
                      const Results& results, const Request& request, Index& solved) {
  problem->is_single = request.is_single;
  auto evaluate = [&] { Kind::evaluate({&problem, 1}); };
  const Setting setting{*problem, evaluate, terms, scale, shares_hessian};
  if (!request.lams.size())
    return structured_scales(setting, *request.structure, request.max_steps);
  const auto solve = structured_solver(setting, *request.structure, request.tol, request.max_steps);
  Ending ending{};
  follow<Kind>(
      {problem}, &results, request, solved,
      [&](double lam, double /*next*/) { ending = solve(lam); },
      [&](Index /*b*/) { return ending; });
  return {};
}

// One problem for each entry of `weights`. Every array has the rows last.
struct RowData {
  const Design& X;
  const Loss& loss;
  Index outputs;
  In<2> y;
  Maybe<In<2>> offset;
  Maybe<In<2>> least;       // each row's infimum of the loss
  In<3> weights;            // (problems, outputs or 1, rows)
  Maybe<In<1>> start;       // coefficients
  Maybe<In<1>> intercepts;  // a start, for a loss whose link cannot be guessed
  bool fit_intercept;
  bool standardize;
};

Scales solve_rows(const RowData& given, const Form& form, const Request& request,
                  const std::vector<Results>& results) {
  const auto& [X, loss, outputs, y, offset, least, weights, start, intercepts, fit_intercept,
               standardize] = given;
  const Index count = std::ssize(results), features = X.columns - 1;
  require(X.is_finite && outputs > 0 && count > 0 && loss.takes(X.rows, outputs), "the problem");
  require(X.places.empty() || !loss.couples_rows, "the order of the rows");
  require(count == 1 || (outputs == 1 && !request.structure), "the batch");
  require(!X.probed() || (request.structure && !standardize), "a problem on an operator");
  const bool shares_hessian = count > 1 && dynamic_cast<const Dense*>(&X);
  require(!shares_hessian || X.columns <= 4096, "the batch");
  request.check(features * outputs);
  const Index columns = Index(y.shape(0)), sets = weights.shape(1) == 1 ? 1 : outputs;
  require(columns == outputs || (columns > 0 && loss.reads_whole_rows && intercepts), "y");
  require_shape(y, {columns, X.rows}, "y");
  require_shape(offset, {outputs, X.rows}, "offset");
  require_shape(least, {least && least->shape(0) == 1 ? 1 : outputs, X.rows}, "least");
  require_shape(weights, {count, sets, X.rows}, "weights");
  require_shape(intercepts, {outputs}, "intercepts");
  require_shape(start, {features * outputs}, "start");
  for (const Results& each : results) {
    each.check(request, features, outputs, X.rows);
    require(!each.losses || (loss.is_additive && !loss.is_kinked), "losses");
  }
  const Terms terms = read_terms(form, features * outputs);

  Scales scales;
  in_background(request.report, [&](Index& solved) {
    auto pad = [&](const Maybe<In<2>>& values) {
      const Index size = values ? Index(values->shape(0)) : 0;
      Values rows(size * X.length, 0.0);
      for (Index k = 0; k < size; ++k) X.arrange(data(values) + k * X.rows, &rows[k * X.length]);
      return rows;
    };
    Data shared{X,
                loss,
                outputs,
                pad(y),
                pad(offset),
                Values(outputs, 0.0),
                pad(least),
                Values(data(intercepts), data(intercepts) + (intercepts ? outputs : 0)),
                fit_intercept,
                standardize,
                shares_hessian};
    for (Index k = 0; k < outputs && loss.is_of_residual && fit_intercept; ++k) {
      double* const column = &shared.y[k * X.length];  // a large mean would round the residuals
      const double level =
          median_of_medians(typical_rows(weights.data() + k % sets * X.rows, X.rows),
                            [&](Index i) { return column[X.place(i)]; });
      for (Index i = 0; i < X.rows; ++i) column[i] -= level;
      shared.level[k] = level;
    }
    std::vector<std::optional<RowProblem>> problems(count);
    std::vector<RowProblem*> batch(count);
    Values scale;
    Team::side_by_side(count, shared.threads(), [&](Index b) {
      Columns moments(shared, weights.data() + b * sets * X.rows, sets > 1);
      if (request.structure) scale = moments.scale;
      batch[b] = &problems[b].emplace(shared, std::move(moments), terms, data(start));
      if (const auto& rows = results[b].held_out) batch[b]->hold_out(flat(*rows));
      batch[b]->is_only_scored = results[b].losses.has_value();
    });
    if (request.structure) {
      const bool is_alike = loss.is_quadratic && sets == 1;
      scales = run_structured(batch[0], terms, scale, is_alike, results[0], request, solved);
      return;
    }
    const Settings settings{request.tol, request.max_steps, start.has_value(),
                            2 * features > X.rows, shares_hessian};
    scales = run(batch, results.data(), request, settings, solved);
  });
  return scales;
}

// One problem for each row of `yx`, under its own form or under the only one.
Scales solve_gram(const In<2>& xx, const In<2>& yx, const In<1>& yy, const In<1>& scale,
                  const In<1>& centre, const In<1>& level, const std::vector<Form>& forms,
                  const Request& request, const std::vector<Results>& results) {
  const Index features = Index(xx.shape(0)), count = std::ssize(results);
  require(features > 0 && (forms.size() == 1 || forms.size() == results.size()), "the problem");
  require_shape(xx, {features, features}, "xx");
  require_shape(yx, {count, features}, "yx");
  require_shape(yy, {count}, "yy");
  require_shape(level, {count}, "level");
  require_shape(scale, {features}, "scale");
  require_shape(centre, {features}, "centre");
  request.check(features);
  for (const Results& each : results) each.check(request, features, 1, 0);
  std::vector<Terms> terms;
  terms.reserve(forms.size());
  for (const Form& form : forms) terms.push_back(read_terms(form, features));

  Scales largest;
  in_background(request.report, [&](Index& solved) {
    const Piecewise loss(-kInfinity, kInfinity, 1, {});
    const auto matrix = std::make_shared<StoredHessian>(xx.data(), features);
    const Values scales(scale.data(), scale.data() + features);
    Values norms(features);
    for (Index j = 0; j < features; ++j) norms[j] = std::sqrt(std::max(matrix->diagonal(j), 0.0));
    for (Index t = 0; t < count; ++t) {
      const Terms& its_terms = terms[t % terms.size()];
      const Penalty penalty(its_terms, scales, 1, features);
      GramProblem problem(loss, penalty, norms, matrix, yx.data() + t * features, yy.data()[t]);
      problem.centre = flat(centre), problem.level[0] = level.data()[t];
      const Settings settings{request.tol, request.max_steps, false, false, false};
      const Scales own =
          request.structure
              ? run_structured(&problem, its_terms, scales, false, results[t], request, solved)
              : run<GramProblem>({&problem}, &results[t], request, settings, solved);
      largest = {std::max(largest.first, own.first), std::max(largest.second, own.second)};
    }
  });
  return largest;
}

template <class T>
void make_dense(Dense* self, const nb::ndarray<const T, nb::ndim<2>, nb::device::cpu>& X,
                const Maybe<In<1>>& weights, const Maybe<In<1>>& means, Index threads,
                bool may_sort) {
  const Index rows = Index(X.shape(0)), down = X.stride(0), across = X.stride(1);
  require_shape(means, {Index(X.shape(1))}, "means");
  require_shape(weights, {rows}, "weights");
  auto make = [&](auto entry) {
    const Copying how{data(weights), data(means), threads, may_sort, across == 1};
    in_background(nb::none(), [&](Index& /*solved*/) {
      new (self) Dense(rows, Index(X.shape(1)), entry, how);
    });
  };
  // A design that waits keeps this function, and with it X.
  if (across == 1)
    return make([X, down](Index i, Index j) { return double(X.data()[i * down + j]); });
  make([=, first = X.data()](Index i, Index j) { return double(first[i * down + j * across]); });
}

void make_sparse(Sparse* self, Index rows, const Array<const Index, 1>& starts,
                 const Array<const std::int32_t, 1>& places, const In<1>& entries,
                 const Maybe<In<1>>& weights) {
  require_shape(weights, {rows}, "weights");
  new (self) Sparse(rows, flat(starts), flat(places), flat(entries), data(weights));
}

}  // namespace
}  // namespace jaxreg

void bind_linear(nb::module_& module) {
  using namespace jaxreg;
  using namespace nb::literals;
  const auto given = nb::arg().noconvert();  // a converted copy would swallow the results
  const auto any = nb::arg();
  const auto maybe = nb::arg().none();
  const auto given_maybe = nb::arg().noconvert().none();
  nb::class_<Design>(module, "Design")
      .def_ro("is_finite", &Design::is_finite)
      .def_rw("threads", &Design::threads)
      .def_prop_ro("extremes", &Design::extremes);
  nb::class_<Dense, Design>(module, "Dense")
      .def("__init__", make_dense<double>, given, maybe, maybe, any, "may_sort"_a = false)
      .def("__init__", make_dense<float>, given, maybe, maybe, any, "may_sort"_a = false);
  nb::class_<Sparse, Design>(module, "Sparse")
      .def("__init__", make_sparse, any, any, any, any, maybe)
      .def_prop_ro("is_tall", &Sparse::is_tall);
  nb::class_<Operator, Design>(module, "Operator")
      .def(nb::init<Index, nb::callable, nb::callable, const In<1>&, const In<1>&, const In<1>&>());

  nb::class_<Request>(module, "Request")
      .def(nb::init<In<1>, double, Index, bool, std::shared_ptr<const Structure>, nb::object>(),
           any, any, any, any, maybe, maybe);
  nb::class_<Results>(module, "Results")
      .def(nb::init<Out<2>, Maybe<Results::Strided>, Maybe<Array<const Index, 1>>, Maybe<Out<3>>,
                    Maybe<In<1>>, Maybe<Out<1>>>(),
           given, given_maybe, maybe, given_maybe, "shares"_a = nb::none(),
           "losses"_a.noconvert() = nb::none());
  nb::class_<RowData>(module, "RowData")
      .def(nb::init<const Design&, const Loss&, Index, In<2>, Maybe<In<2>>, Maybe<In<2>>, In<3>,
                    Maybe<In<1>>, Maybe<In<1>>, bool, bool>(),
           nb::kw_only(), "X"_a, "loss"_a, "outputs"_a, "y"_a, "offset"_a.none(), "least"_a.none(),
           "weights"_a, "start"_a.none(), "intercepts"_a.none(), "fit_intercept"_a, "standardize"_a,
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
  module.def("solve_rows", solve_rows);
  module.def("solve_gram", solve_gram);
}
