// A design that Python multiplies by. Only the solver in structured/ can afford it.
#pragma once

#include "arrays.hpp"
#include "design.hpp"

namespace jaxreg {

class Operator final : public Design {
 public:
  // `times` and `adjoint` take one vector, which is theirs to keep. The rest is as in `Probed`.
  Operator(Index rows, nb::callable times, nb::callable adjoint, const In<1>& means,
           const In<1>& norms, const In<1>& errors)
      : Design(rows, Index(means.size())),
        times_(std::move(times)),
        adjoint_(std::move(adjoint)),
        features_(columns - 1) {
    require_shape(norms, {features_}, "norms");
    require_shape(errors, {features_}, "errors");
    centre.assign(means.data(), means.data() + features_);
    probed_.norms.assign(norms.data(), norms.data() + features_);
    probed_.errors.assign(errors.data(), errors.data() + features_);
    probed_.norms.push_back(1);
    probed_.errors.push_back(0);
    probed_.cost = kCallCost + kEntryCost * double(rows + features_);
  }

  void predict(Index /*top*/, List list, const double* w, Index count, double** z) const override {
    for (Index l = 0; l < count; ++l) {
      const nb::gil_scoped_acquire lock;
      const auto [argument, vector] = zeros(features_);
      double shift = 0;
      bool is_zero = true;
      for (Index c = 0; c < std::ssize(list); ++c) {
        const Index j = list[c];
        const double value = w[c * count + l];
        shift += j < features_ ? -centre[j] * value : value;
        if (j == features_) continue;
        vector[j] = value;
        is_zero &= value == 0;
      }
      if (!is_zero) jaxreg::axpy(1, call(times_, argument, rows).data(), z[l], rows);
      for (Index i = 0; i < rows; ++i) z[l][i] += shift;
    }
  }

  // A column that is 0 but for rounding gives 0.
  void correlate(Index /*top*/, List list, double** r, Index count, double* g) const override {
    for (Index l = 0; l < count; ++l) {
      const nb::gil_scoped_acquire lock;
      const auto [argument, vector] = zeros(rows);
      std::copy_n(r[l], rows, vector);
      const auto total = double(std::accumulate(vector, vector + rows, 0.0L));
      const In<1> image = call(adjoint_, argument, features_);
      for (Index c = 0; c < std::ssize(list); ++c) {
        const Index j = list[c];
        if (probed_.norms[j] == 0) continue;
        g[c * count + l] += j < features_ ? image.data()[j] - centre[j] * total : total;
      }
    }
  }

  double dot(Index j, const double* a, const double* b) const override {
    return jaxreg::dot(column(j, b).data(), a, length);
  }
  void axpy(Index j, double factor, const double* b, double* u) const override {
    jaxreg::axpy(factor, column(j, b).data(), u, length);
  }
  double squares(Index j, const double* a) const override {
    Values x = column(j, nullptr);
    for (double& each : x) each *= each;
    return jaxreg::dot(x.data(), a, length);
  }
  Index worth_factoring() const override { return 0; }
  const Probed* probed() const override { return &probed_; }

 private:
  // Guesses, for a fast transform. A timing would make the answer's last digits vary.
  static constexpr double kCallCost = 1e5, kEntryCost = 40;

  // The interpreter's lock must be held for these two.
  static std::pair<nb::object, double*> zeros(Index size) {
    const nb::object array = nb::module_::import_("numpy").attr("zeros")(size);
    return {array, nb::cast<Out<1>>(array).data()};
  }
  static In<1> call(const nb::callable& product, nb::handle vector, Index size) {
    const auto image = nb::cast<In<1>>(product(vector));
    require_shape(image, {size}, "an operator's product");
    return image;
  }

  // Times b, if that is not null.
  Values column(Index j, const double* b) const {
    Values x(length, 0.0);
    const double one = 1;
    double* out = x.data();
    predict(0, List(&j, 1), &one, 1, &out);
    for (Index i = 0; i < rows && b; ++i) x[i] *= b[i];
    return x;
  }

  nb::callable times_, adjoint_;
  Index features_;
  Probed probed_;
};

}  // namespace jaxreg
