// The loss's Hessian H in the coefficients: as products with X, or as a stored matrix.
#pragma once

#include <memory>

#include "outputs.hpp"

namespace jaxreg {

// It holds one vector v of moves, and answers questions about H·v.
class Hessian {
 public:
  virtual ~Hessian() = default;

  // Called before the entries of `list` are asked about.
  virtual void extend(List /*list*/) {}

  // out[b·|rows| + a] = H[rows[a], columns[b]].
  virtual void block(List rows, List columns, double* out) = 0;
  virtual double diagonal(Index e) = 0;
  virtual void diagonals(List list, double* out) {
    for (const Index e : list) *out++ = diagonal(e);
  }
  // H[e, intercept] / H[intercept, intercept], or 0 where that is of no use.
  virtual double mean(Index /*e*/) { return 0; }

  virtual void set(List list, const double* moves) = 0;
  virtual void add(Index e, double move) = 0;
  virtual double slope(Index e) = 0;  // (H·v)[e]
  virtual void slopes(List list, double* out) {
    for (const Index e : list) *out++ = slope(e);
  }
  virtual double energy() = 0;  // vᵀ·H·v, for the v of the last `set`

  // A quicker, rougher way to multiply by H on `list`, in which the intercept is last; or nothing.
  virtual Product rough(List /*list*/, bool /*is_long*/) { return {}; }

  // Whether `energy` comes from the rows, and so keeps the digits that H's entries lose.
  virtual bool has_rows() const = 0;
};

// Xᵀ·diag(h)·X for each output. Subclasses add what couples a row's outputs, or the rows.
class RowHessian : public Hessian {
 public:
  RowHessian(const Design& design, Values curvature)
      : h(std::move(curvature)),
        dz(h.size(), 0.0),
        X_(design),
        n_(design.length),
        outputs_(std::ssize(h) / n_),
        buffer_(n_),
        products_(design, outputs_) {}

  void block(List rows, List columns, double* out) override {
    if (outputs_ == 1 && !couples_outputs() && X_.cross(rows, columns, h.data(), out)) return;
    const Index size = std::ssize(rows);
    by_output(rows, outputs_, [&](Index m, List features, auto place) {
      for (Index first = 0; first < std::ssize(columns); first += kChunk) {
        const Index count = std::min(kChunk, std::ssize(columns) - first);
        const double work = double(n_) * double(count * std::ssize(features));
        const Values products = X_.sum_panels(work, [&](Index begin, Index end) {
          return multiply(m, features, columns.subspan(first, count), begin, end);
        });
        for (Index a = 0; a < std::ssize(features); ++a) {
          for (Index b = 0; b < count; ++b)
            out[(first + b) * size + place(a)] = products[a * count + b];
        }
      }
    });
  }

  double diagonal(Index e) override {
    return X_.squares(e / outputs_, own_curvature(e % outputs_));
  }
  void diagonals(List list, double* out) override {
    weighted_squares(X_, list, outputs_, own_curvature(0), out);
  }
  double mean(Index e) override {
    if (outputs_ > 1) return 0;
    if (total_ == 0) total_ = X_.dot(X_.columns - 1, h.data(), nullptr);
    return divide(X_.dot(e, h.data(), nullptr), total_);
  }

  void set(List list, const double* moves) override {
    if (outputs_ > 1) return products_.predict(list, moves, dz.data());
    std::ranges::fill(dz, 0.0);
    for (Index top = 0; top < n_; top += X_.height) {
      double* z = &dz[top];
      X_.predict(top, list, moves, 1, &z);
    }
  }
  void add(Index e, double move) override {
    X_.axpy(e / outputs_, move, nullptr, &dz[e % outputs_ * n_]);
  }
  double slope(Index e) override {
    const Index at = e % outputs_ * n_;
    return X_.dot(e / outputs_, &h[at], &dz[at]);
  }
  void slopes(List list, double* out) override {
    auto panel = [&](Index k, Index top, double* space) {
      image(k, top, X_.panel(top), space);
      return space;
    };
    if (outputs_ > 1) return products_.correlate(list, panel, out);
    image(0, 0, n_, buffer_.data());
    std::fill_n(out, list.size(), 0.0);
    for (Index top = 0; top < n_; top += X_.height) {
      double* r = &buffer_[top];
      X_.correlate(top, list, &r, 1, out);
    }
    poll();
  }
  double energy() override {
    double total = 0;
    for (Index k = 0; k < outputs_; ++k) {
      for (Index i = 0; i < n_; ++i) buffer_[i] = h[k * n_ + i] > 0 ? square(dz[k * n_ + i]) : 0;
      total += dot(&h[k * n_], buffer_.data(), n_);
    }
    return total;
  }
  Product rough(List list, bool is_long) override {
    return outputs_ == 1 ? X_.rough_gram(list, h.data(), is_long) : Product();
  }
  bool has_rows() const override { return true; }

  // Whether the Hessian `far`, at z + 2·dz, keeps half of this one wherever z `moves`.
  using Moves = std::function<bool(Index)>;
  virtual bool is_kept_by(const RowHessian& far, const Moves& moves) const {
    for (Index i = 0; i < std::ssize(h); ++i) {
      if (!(2 * far.h[i] + 1e-300 >= h[i]) && moves(i)) return false;
    }
    return true;
  }

  const Design& design() const { return X_; }
  // Each row's ∂²loss/∂z[k]². The later outputs follow.
  virtual const double* own_curvature(Index k) const { return &h[k * n_]; }

  const Values h;  // weighted, with the outputs one after another
  Values dz;       // X·v, or that less a shift which changes nothing

 protected:
  static constexpr Index kChunk = 24;  // columns that are multiplied together

  virtual bool couples_outputs() const { return false; }
  // Multiplies the panel x, which starts at the row `top`, by each row's ∂²loss/∂z[m]∂z[k].
  virtual void weigh(Index m, Index /*k*/, Index top, double* x) const {
    const double* const second = &h[m * n_ + top];
    for (Index i = 0, size = X_.panel(top); i < size; ++i) x[i] *= second[i];
  }
  // The rows' Hessians times dz, in output k, for `size` rows from `top`: all, if k is the only
  // one.
  virtual void image(Index k, Index top, Index size, double* out) {
    const Index first = k * n_ + top;
    for (Index i = 0; i < size; ++i) out[i] = h[first + i] * dz[first + i];
  }

  const Design& X_;
  Index n_, outputs_;
  Values buffer_;
  OutputProducts products_;

 private:
  // The terms of some rows in H[`features` of the output m, `columns`].
  Values multiply(Index m, List features, List columns, Index begin, Index end) const {
    const Index count = std::ssize(columns), height = X_.height;
    Values images(count * height), products(features.size() * count, 0.0);
    double* parts[kChunk];
    for (Index top = begin; top < end; top += height) {
      for (Index b = 0; b < count; ++b) {
        const Index j = columns[b] / outputs_, k = columns[b] % outputs_;
        double* const x = parts[b] = &images[b * height];
        if (k == m || couples_outputs()) {
          read_column(X_, top, j, x);
          weigh(m, k, top, x);
        } else {
          std::fill_n(x, X_.panel(top), 0.0);
        }
      }
      X_.correlate(top, features, parts, count, products.data());
      poll();
    }
    return products;
  }

  double total_ = 0;
};

// A Gram matrix that is given, or the entries of another Hessian, each computed once.
class StoredHessian final : public Hessian {
 public:
  StoredHessian(const double* matrix, Index size)
      : matrix_(matrix), stride_(size), known_(size), place_(size), image_(size) {
    for (Index e = 0; e < size; ++e) known_[e] = place_[e] = e;
  }
  StoredHessian(std::unique_ptr<Hessian> source, Index size)
      : source_(std::move(source)),
        storage_(size * size),
        matrix_(storage_.data()),
        stride_(size),
        place_(size, -1),
        image_(size, 0.0) {}

  // Computes the entries between `list` and all that came before. Other methods read only those.
  void extend(List list) override {
    if (!source_) return;
    Index first = std::ssize(known_);
    for (const Index e : list) {
      if (place_[e] < 0) place_[e] = std::ssize(known_), known_.push_back(e);
    }
    Values part;
    for (Index end = 0; first < std::ssize(known_); first = end) {
      end = std::min<Index>(first + 24, std::ssize(known_));
      part.resize((end - first) * end);
      source_->block(List(known_).first(end), List(known_).subspan(first, end - first),
                     part.data());
      for (Index b = first; b < end; ++b) {
        for (Index a = 0; a <= b; ++a) {
          storage_[a * stride_ + b] = storage_[b * stride_ + a] = part[(b - first) * end + a];
        }
      }
    }
  }

  void block(List rows, List columns, double* out) override {
    for (const Index b : columns) {
      for (const Index a : rows) *out++ = row(b)[place_[a]];
    }
  }
  double diagonal(Index e) override { return row(e)[place_[e]]; }

  void set(List list, const double* moves) override {
    const Index size = std::ssize(known_), count = std::ssize(list);
    double* __restrict const image = image_.data();
    std::fill_n(image, size, 0.0);
    Index a = 0;
    for (; a + 4 <= count; a += 4) {
      const double *p = row(list[a]), *q = row(list[a + 1]), *r = row(list[a + 2]),
                   *s = row(list[a + 3]);
      const double u = moves[a], v = moves[a + 1], w = moves[a + 2], x = moves[a + 3];
      for (Index i = 0; i < size; ++i) image[i] += u * p[i] + v * q[i] + w * r[i] + x * s[i];
    }
    for (; a < count; ++a) add(list[a], moves[a]);
    energy_ = 0;
    for (a = 0; a < count; ++a) energy_ += moves[a] * slope(list[a]);
  }
  void add(Index e, double move) override { axpy(move, row(e), image_.data(), std::ssize(known_)); }
  double slope(Index e) override { return image_[place_[e]]; }
  double energy() override { return energy_; }
  bool has_rows() const override { return false; }
  const Values& image() const { return image_; }

 private:
  const double* row(Index e) const { return matrix_ + place_[e] * stride_; }

  std::unique_ptr<Hessian> source_;
  Values storage_;
  const double* matrix_;
  Index stride_;
  Indices known_, place_;
  Values image_;
  double energy_ = 0;
};

}  // namespace jaxreg
