// What a penalty has beyond the terms of `Penalty`, and the entry to the solver for such a sum:
//
//     Penalty(w) + weight·block(w) + Σ term(D·w + c).
#pragma once

#include "../problem.hpp"
#include "../status.hpp"
#include "prox.hpp"

namespace jaxreg {

// A sparse matrix, by columns.
struct Matrix {
  Index columns() const { return std::ssize(starts) - 1; }

  // Calls visit(row, value) for each entry of a column. Those past the last are empty.
  template <class Visit>
  void each(Index column, Visit visit) const {
    if (column >= columns()) return;
    for (Index k = starts[column]; k < starts[column + 1]; ++k) visit(places[k], values[k]);
  }
  // The product with v, of which only `entries` are read.
  Values times(List entries, const Values& v) const {
    Values image(rows, 0.0);
    for (const Index e : entries) {
      if (v[e] != 0) each(e, [&](Index i, double value) { image[i] += value * v[e]; });
    }
    return image;
  }
  double column_dot(Index column, const Values& y) const {
    double total = 0;
    each(column, [&](Index i, double value) { total += value * y[i]; });
    return total;
  }

  Index rows;
  Indices starts, places;
  Values values;
};

// A function with two derivatives.
class Smooth {
 public:
  explicit Smooth(Index size) : size(size) {}
  Smooth(const Smooth&) = delete;
  Smooth& operator=(const Smooth&) = delete;
  virtual ~Smooth() = default;

  // Returns the value at x.
  virtual double expand(const Values& x, Values& gradient) const = 0;
  // The Hessian at x, times v.
  virtual Values times(const Values& x, const Values& v) const = 0;
  // About its diagonal.
  virtual Values diagonal(const Values& x) const = 0;

  const Index size;
};

// ½·xᵀPx.
class Quadratic final : public Smooth {
 public:
  explicit Quadratic(Matrix matrix)
      : Smooth(matrix.rows),
        matrix_(std::move(matrix)),
        entries_(all_entries(size)),
        diagonal_(size, 0.0) {
    for (const Index e : entries_)
      matrix_.each(e, [&](Index i, double value) { diagonal_[e] += i == e ? value : 0; });
  }

  double expand(const Values& x, Values& gradient) const override {
    gradient = times(x, x);
    return std::max(dot(x, gradient) / 2, 0.0);
  }
  Values times(const Values& /*x*/, const Values& v) const override {
    return matrix_.times(entries_, v);
  }
  Values diagonal(const Values& /*x*/) const override { return diagonal_; }

 private:
  Matrix matrix_;
  Indices entries_;
  Values diagonal_;
};

// term(D·w + c), where the term is weight·smooth, or else has a prox.
struct Composed {
  Matrix map;
  Values constant;
  std::shared_ptr<const Smooth> smooth;
  double weight;
  Prox prox;
  bool keeps_units;  // or else D reads the standardized coefficients
  Index bandwidth;   // of its Hessian in w
};

struct Structure {
  std::shared_ptr<const Block> block;  // or null
  double weight;
  std::vector<Composed> terms;
  bool sweeps_bound;  // whether λ scales the bound of a set, and not the strengths
};

// A problem, with what the solver cannot read off it.
struct Setting {
  Problem& problem;
  std::function<void()> evaluate;
  const Terms& terms;
  const Values& scale;  // of each feature
  bool shares_hessian;  // whether all the outputs have one, and none between them
};

// λmax, and the λ at which the smooth terms leave about a tenth of a degree of freedom.
using Scales = std::pair<double, double>;

// The latter, from the sum of the columns' mean squares over their ridge weights.
inline double stiff_lam(const Problem& p, double freedom) {
  // A kink has no curvature, so take that of a parabola like it.
  double curvature = p.loss.is_kinked ? divide(p.sums.slope_squares, p.excess()) : p.sums.curvature;
  if (p.loss.is_shift_invariant) curvature = p.sums.slope_squares;
  return 10 * freedom * curvature / square(double(p.outputs));
}

// A function that takes the problem from its last solution to the one at a new λ.
std::function<Ending(double)> structured_solver(const Setting& setting, const Structure& structure,
                                                double tol, Index max_steps);
Scales structured_scales(const Setting& setting, const Structure& structure, Index max_steps);

}  // namespace jaxreg
