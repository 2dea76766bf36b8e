// The RBF kernel, exp(−gamma·‖a − b‖²).
//
// Between short rows it is taken from their differences, which never cancel. An entry then costs
// less than new memory for it, so a sum over many of them is made without storing any.
#include "arrays.hpp"

namespace jaxreg {
namespace {

// Some rows of B, by columns, with one row in each lane.
class Tile {
 public:
  static constexpr Index kVectors = 4, kRows = kVectors * kWidth;
  using Lanes = std::array<Vec, kVectors>;

  explicit Tile(Index features) : columns_(features, Lanes{}) {}

  void read(const double* rows, Index count) {
    for (Index i = 0; i < count; ++i) {
      for (Lanes& column : columns_) column[i / kWidth][i % kWidth] = *rows++;
    }
  }
  // The kernel between them and the row `a`.
  [[gnu::always_inline]] Lanes against(const double* a, double gamma) const {
    Lanes squares{};
    for (const Lanes& column : columns_) {
      const double x = *a++;
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) squares[v] += (column[v] - x) * (column[v] - x);
    }
#pragma GCC unroll 4
    for (Vec& each : squares) each = exp(-gamma * each);
    return squares;
  }

 private:
  std::vector<Lanes, Aligned<Lanes>> columns_;
};

// Calls visit(tile, its first row, its count of rows) on all of B, side by side.
template <class Visit>
void each_tile(const In<2>& A, const In<2>& B, Index threads, Visit visit) {
  const Index rows = Index(B.shape(0)), features = Index(B.shape(1));
  require(Index(A.shape(1)) == features, "A");
  constexpr Index kExpCost = 20;  // in multiply-adds
  const double work = double(A.shape(0)) * double(rows * (features + kExpCost)) / kWidth;
  in_background(nb::none(), [&](Index& /*solved*/) {
    const Index tiles = (rows + Tile::kRows - 1) / Tile::kRows;
    share_out(tiles, shares_of(work, threads), [&](Index begin, Index end) {
      Tile tile(features);
      for (Index first = begin * Tile::kRows; first < end * Tile::kRows; first += Tile::kRows) {
        const Index count = std::min(Tile::kRows, rows - first);
        tile.read(B.data() + first * features, count);
        visit(tile, first, count);
      }
    });
  });
}

// out[i, j] ← k(A[i], B[j]).
void gaussians(const In<2>& A, const In<2>& B, double gamma, const Out<2>& out, Index threads) {
  const Index height = Index(A.shape(0)), width = Index(B.shape(0));
  require_shape(out, {height, width}, "out");
  each_tile(A, B, threads, [&](const Tile& tile, Index first, Index count) {
    for (Index i = 0; i < height; ++i) {
      const Tile::Lanes values = tile.against(A.data() + i * A.shape(1), gamma);
      std::memcpy(out.data() + i * width + first, values.data(), count * sizeof(double));
    }
  });
}

// out[j] ← Σ coef[i]·k(A[i], B[j]).
void sum_gaussians(const In<2>& A, const In<2>& B, double gamma, const In<1>& coef,
                   const Out<1>& out, Index threads) {
  constexpr Index kRun = 32;  // terms that are added apart, so that the total rounds seldom
  const Index terms = Index(A.shape(0));
  require_shape(coef, {terms}, "coef");
  require_shape(out, {Index(B.shape(0))}, "out");
  each_tile(A, B, threads, [&](const Tile& tile, Index first, Index count) {
    Tile::Lanes total{};
    for (Index start = 0; start < terms; start += kRun) {
      Tile::Lanes part{};
      for (Index i = start; i < std::min(start + kRun, terms); ++i) {
        const Tile::Lanes values = tile.against(A.data() + i * A.shape(1), gamma);
        for (Index v = 0; v < Tile::kVectors; ++v) part[v] += coef(i) * values[v];
      }
      for (Index v = 0; v < Tile::kVectors; ++v) total[v] += part[v];
    }
    std::memcpy(out.data() + first, total.data(), count * sizeof(double));
  });
}

// x ← exp(min(x, 0)), for long rows, whose exponents come from a product of matrices.
void decay(const Out<2>& exponents) {
  const nb::gil_scoped_release released;
  auto apply = [](double* x, size_t count) {
    Vec part{};
    std::memcpy(&part, x, count * sizeof *x);
    part = exp(min(part, Vec{}));
    std::memcpy(x, &part, count * sizeof *x);
  };
  const size_t rest = exponents.size() % kWidth, whole = exponents.size() - rest;
  for (size_t i = 0; i < whole; i += kWidth) apply(exponents.data() + i, kWidth);
  if (rest) apply(exponents.data() + whole, rest);
}

}  // namespace
}  // namespace jaxreg

void bind_gaussians(nb::module_& module) {
  using namespace nb::literals;
  // With more features than this, a product of matrices is quicker.
  module.attr("SHORT_ROW") = 3 * jaxreg::kWidth;
  module.def("gaussians", jaxreg::gaussians, "A"_a, "B"_a, "gamma"_a, "out"_a.noconvert(),
             "threads"_a);
  module.def("sum_gaussians", jaxreg::sum_gaussians, "A"_a, "B"_a, "gamma"_a, "coef"_a,
             "out"_a.noconvert(), "threads"_a);
  module.def("decay", jaxreg::decay, "exponents"_a.noconvert());
}
