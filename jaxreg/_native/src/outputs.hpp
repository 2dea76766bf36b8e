// Products of X with coefficients that have several outputs, in one reading of each panel.
#pragma once

#include "design.hpp"
#include "threads.hpp"

namespace jaxreg {

// The entries are arranged as a matrix of features by outputs, one for each thread. Where that
// would be mostly zeros, each output has a vector of its own instead.
class OutputProducts {
 public:
  // Gives one output's vector on the panel that starts at a row. It may use the space it is lent.
  using Panel = std::function<double*(Index output, Index top, double* space)>;

  OutputProducts(const Design& design, Index outputs) : X_(design), outputs_(outputs) {}

  // z = X·w, for the w that has these `values` on `list`. z has the outputs one after another.
  void predict(List list, const double* values, double* z) {
    arrange(list);
    for (size_t a = 0; a < list.size(); ++a) matrix_[cells_[a]] = values[a];
    each_panel([&](const Part& part, Index top, double** vectors, double* /*space*/) {
      for (Index l = 0; l < part.count; ++l) {
        vectors[l] = z + (part.output + l) * X_.length + top;
        std::fill_n(vectors[l], X_.panel(top), 0.0);
      }
      X_.predict(top, part.features, matrix_.data() + part.start, part.count, vectors);
    });
  }
  // out = Xᵀ·r on `list`.
  void correlate(List list, const Panel& r, double* out) {
    arrange(list);
    each_panel([&](const Part& part, Index top, double** vectors, double* space) {
      if (part.features.empty()) return;
      for (Index l = 0; l < part.count; ++l)
        vectors[l] = r(part.output + l, top, space + l * X_.height);
      X_.correlate(top, part.features, vectors, part.count, matrix_.data() + part.start);
    });
    for (const Index cell : cells_) *out++ = matrix_[cell];
  }

 private:
  // A multiplication costs this many times more in a vector's product than in a matrix's.
  static constexpr Index kVectorCost = 3;

  struct Part {
    Indices features;
    Index output = 0, count = 1;  // the first output, and how many there are
    Index start = 0;              // in the matrix
  };

  // Leaves the matrix at 0.
  void arrange(List list) {
    std::ranges::fill(matrix_, 0.0);
    if (!parts_.empty() && std::ranges::equal(list, entries_)) return;
    entries_.assign(list.begin(), list.end());
    Indices features, place(X_.columns, -1);
    Index apart = 0, together = 0;
    for (const Index e : list) {
      const Index j = e / outputs_, cost = X_.entries(j);
      apart += cost * kVectorCost;
      if (place[j] >= 0) continue;
      place[j] = std::ssize(features);
      features.push_back(j);
      together += cost * outputs_;
    }
    const bool is_together = together < apart;
    shares_ = shares_of(double(std::min(together, apart)), std::min(X_.threads, outputs_));
    parts_.assign(is_together ? shares_ : outputs_, {});
    Indices part_of;
    for (Index b = 0; b < std::ssize(parts_); ++b) {
      parts_[b].output = std::ssize(part_of);
      part_of.resize(outputs_ * (b + 1) / std::ssize(parts_), b);
      parts_[b].count = std::ssize(part_of) - parts_[b].output;
      if (is_together) parts_[b].features = features;
    }
    cells_.resize(list.size());
    for (size_t a = 0; a < list.size(); ++a) {
      const Index j = list[a] / outputs_, k = list[a] % outputs_;
      Part& part = parts_[part_of[k]];
      cells_[a] = is_together ? place[j] * part.count + k - part.output : std::ssize(part.features);
      if (!is_together) part.features.push_back(j);
    }
    Index size = 0;
    for (Part& part : parts_)
      part.start = std::exchange(size, size + std::ssize(part.features) * part.count);
    for (size_t a = 0; a < list.size(); ++a) cells_[a] += parts_[part_of[list[a] % outputs_]].start;
    matrix_.assign(size, 0.0);
  }

  template <class Visit>
  void each_panel(Visit visit) {
    const Index widest = parts_.back().count;
    share_out(std::ssize(parts_), shares_, [&](Index begin, Index end) {
      std::vector<double*> vectors(widest);
      Values space(widest * X_.height);
      for (Index top = 0; top < X_.length; top += X_.height) {
        for (Index b = begin; b < end; ++b) visit(parts_[b], top, vectors.data(), space.data());
        poll();
      }
    });
  }

  const Design& X_;
  Index outputs_, shares_ = 1;
  Indices entries_, cells_;
  std::vector<Part> parts_;
  Values matrix_;
};

// Copies the panel of column j that starts at the row `top`.
inline void read_column(const Design& X, Index top, Index j, double* x) {
  const double one = 1;
  std::fill_n(x, X.panel(top), 0.0);
  X.predict(top, List(&j, 1), &one, 1, &x);
}

// For each entry of `list`, Σ x²·weights over its column and its output's weights.
inline void weighted_squares(const Design& X, List list, Index outputs, const double* weights,
                             double* out) {
  const Index n = X.length;
  if (outputs == 1 || X.height == n) {
    return by_output(list, outputs, [&](Index k, List features, auto place) {
      for (Index a = 0; a < std::ssize(features); ++a)
        out[place(a)] = X.squares(features[a], &weights[k * n]);
    });
  }
  std::fill_n(out, list.size(), 0.0);
  Values squares(X.height);
  for (Index top = 0; top < n; top += X.height) {
    const Index size = X.panel(top);
    Index first = -outputs;  // the first entry of the feature that `squares` holds
    for (size_t a = 0; a < list.size(); ++a) {
      if (list[a] < first || list[a] >= first + outputs) {
        first = list[a] / outputs * outputs;
        read_column(X, top, first / outputs, squares.data());
        for (Index i = 0; i < size; ++i) squares[i] *= squares[i];
      }
      out[a] += dot(squares.data(), &weights[(list[a] - first) * n + top], size);
    }
    poll();
  }
}

}  // namespace jaxreg
