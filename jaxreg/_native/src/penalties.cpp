// The penalties, as Python makes them. Every shape is checked here.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "arrays.hpp"
#include "penalties/group_norms.hpp"
#include "penalties/k_sparse.hpp"
#include "penalties/l2_balls.hpp"
#include "penalties/simplex.hpp"
#include "penalties/slope.hpp"
#include "penalties/total_variation.hpp"
#include "structured/structure.hpp"

namespace jaxreg {
namespace {

using Numbers = Array<const Index, 1>;

Values copied(const In<1>& array) { return {array.data(), array.data() + array.size()}; }

// The interpreter's lock must be held for these two.
nb::object to_python(View x) {
  nb::object array = nb::module_::import_("numpy").attr("empty")(x.size());
  std::ranges::copy(x, nb::cast<Out<1>>(array).data());
  return array;
}
void from_python(nb::handle result, Span x) {
  const auto array = nb::cast<In<1>>(result);
  require_shape(array, {std::ssize(x)}, "the result of a penalty's function");
  std::ranges::copy(flat(array), x.begin());
}

// A block that Python computes. prox(x, λ·step) returns the point, and a function for J·v.
class CalledBlock final : public Block {
 public:
  CalledBlock(Index size, nb::callable value, nb::callable prox, bool is_constraint)
      : Block(size), value_(std::move(value)), prox_(std::move(prox)) {
    is_set = is_constraint;
    is_opaque = true;
    keeps_zeros = false;
  }

  double value(View x) const override {
    const nb::gil_scoped_acquire lock;
    return nb::cast<double>(value_(to_python(x)));
  }
  void metric(Span steps) const override { equalize(steps, all_entries(size)); }
  void prox(Span x, View steps, const Strength& strength, Face& face) const override {
    const nb::gil_scoped_acquire lock;
    const nb::tuple found(prox_(to_python(x), strength.lam * steps[0]));
    from_python(found[0], x);
    const std::shared_ptr<nb::object> jacobian(new nb::object(found[1]), [](nb::object* function) {
      const nb::gil_scoped_acquire lock;
      delete function;
    });
    face.jacobian = [jacobian, size = size](Span v) {
      const nb::gil_scoped_acquire lock;
      from_python((*jacobian)(to_python(v.first(size))), v.first(size));
    };
  }

 private:
  nb::callable value_, prox_;
};

// A smooth term that Python computes. expand(x, v) returns its value, gradient and Hessian times v.
class CalledSmooth final : public Smooth {
 public:
  CalledSmooth(Index size, nb::callable expand) : Smooth(size), expand_(std::move(expand)) {}

  double expand(const Values& x, Values& gradient) const override {
    const nb::gil_scoped_acquire lock;
    const nb::tuple found(expand_(to_python(x), to_python(x)));
    gradient.resize(size);
    from_python(found[1], gradient);
    return nb::cast<double>(found[0]);
  }
  Values times(const Values& x, const Values& v) const override {
    const nb::gil_scoped_acquire lock;
    Values product(size);
    from_python(nb::tuple(expand_(to_python(x), to_python(v)))[2], product);
    return product;
  }
  Values diagonal(const Values& x) const override {
    Values signs(size);
    for (Index i = 0; i < size; ++i) signs[i] = sign(scatter(i));
    Values found = times(x, signs);
    for (double& each : found) each = std::isfinite(each) ? std::abs(each) : 0;
    return found;
  }

 private:
  nb::callable expand_;
};

List checked_ids(const Numbers& ids, size_t count) {
  require(ids.size() > 0, "a penalty's indices");
  require_below(flat(ids), 0, Index(count), "a penalty's indices");
  return flat(ids);
}

void make_matrix(Matrix* self, Index rows, const Numbers& starts, const Numbers& places,
                 const In<1>& values) {
  const List ends = flat(starts);
  require(!ends.empty() && ends.front() == 0 && std::ranges::is_sorted(ends), "a sparse matrix");
  require_shape(places, {ends.back()}, "a sparse matrix");
  require_shape(values, {ends.back()}, "a sparse matrix");
  require_below(flat(places), 0, rows, "a sparse matrix");
  new (self) Matrix{rows, Indices(ends.begin(), ends.end()),
                    Indices(places.data(), places.data() + places.size()), copied(values)};
}

// `separable` has the rows l1, lower and upper.
void make_composed(Composed* self, const Matrix& map, const In<1>& constant, const In<2>& separable,
                   std::shared_ptr<const Block> block, std::shared_ptr<const Smooth> smooth,
                   double weight, bool keeps_units, Index bandwidth) {
  const Index rows = map.rows;
  require_shape(constant, {rows}, "the constant");
  require_shape(separable, {3, rows}, "the separable term");
  require(rows > 0 && bandwidth >= 0 && (!block || block->size == rows) &&
              (!smooth || smooth->size == rows),
          "a composed term");
  auto row = [&](Index k) {
    return Values(separable.data() + k * rows, separable.data() + (k + 1) * rows);
  };
  Prox prox{row(0), row(1), row(2), Values(rows, 1.0), std::move(block), weight};
  new (self) Composed{map,         copied(constant), std::move(smooth), weight, std::move(prox),
                      keeps_units, bandwidth};
}

}  // namespace
}  // namespace jaxreg

void bind_penalties(nb::module_& module) {
  using namespace jaxreg;
  const auto any = nb::arg();
  const auto maybe = nb::arg().none();
  nb::class_<Bound>(module, "Bound").def(nb::init<double, double>());
  const nb::class_<Block> block(module, "Block");
  nb::class_<Slope, Block>(module, "Slope").def("__init__", [](Slope* self, const In<1>& weights) {
    require(weights.size() > 0, "weights");
    new (self) Slope(flat(weights));
  });
  nb::class_<TotalVariation, Block>(module, "TotalVariation")
      .def("__init__", [](TotalVariation* self, const Numbers& chains, Index length) {
        require(length > 0 && chains.size() % length == 0, "chains");
        new (self) TotalVariation(checked_ids(chains, chains.size()), length);
      });
  nb::class_<GroupNorms, Block>(module, "GroupNorms")
      .def("__init__", [](GroupNorms* self, const Numbers& groups, const In<1>& weights) {
        new (self) GroupNorms(checked_ids(groups, weights.size()), flat(weights));
      });
  nb::class_<L2Balls, Block>(module, "L2Balls")
      .def("__init__", [](L2Balls* self, const Numbers& groups, Bound radius) {
        new (self) L2Balls(checked_ids(groups, groups.size()), radius);
      });
  nb::class_<L1Ball, Block>(module, "L1Ball").def(nb::init<Index, Bound>());
  nb::class_<Simplex, Block>(module, "Simplex").def(nb::init<Index, Bound>());
  nb::class_<KSparse, Block>(module, "KSparse").def(nb::init<Index, Bound>());
  nb::class_<CalledBlock, Block>(module, "CalledBlock")
      .def(nb::init<Index, nb::callable, nb::callable, bool>());

  nb::class_<Matrix>(module, "Matrix").def("__init__", make_matrix);
  const nb::class_<Smooth> smooth(module, "Smooth");
  nb::class_<Quadratic, Smooth>(module, "Quadratic")
      .def("__init__", [](Quadratic* self, const Matrix& matrix) {
        require(matrix.rows == matrix.columns(), "a quadratic form");
        new (self) Quadratic(matrix);
      });
  nb::class_<CalledSmooth, Smooth>(module, "CalledSmooth").def(nb::init<Index, nb::callable>());

  nb::class_<Composed>(module, "Composed")
      .def("__init__", make_composed, any, any, any, maybe, maybe, any, any, any);
  nb::class_<Structure>(module, "Structure")
      .def(nb::init<std::shared_ptr<const Block>, double, std::vector<Composed>, bool>(), maybe,
           any, any, any);
}
