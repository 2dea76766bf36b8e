// A stand-in for the softmax's Hessian H: the block B of each class with itself. Since H ⪯ 2·B, it
// guides coordinate descent and preconditions conjugate gradients, and it never reads X to do so.
// The diagonal is H's own. The correlations come from a sample of the rows, drawn in proportion to
// their curvature in that class.
#pragma once

#include "coupled.hpp"
#include "factor.hpp"

namespace jaxreg {

class ClassBlocks final : public Hessian {
 public:
  // Whether blocks on these entries would repay their time, and hold no more numbers than X.
  static bool are_worthwhile(const Design& X, Index outputs, List entries) {
    Indices sizes(outputs, 0);
    Index filled = 0, numbers = 0;
    for (const Index e : entries) {
      ++sizes[e % outputs];
      filled += X.entries(e / outputs);
    }
    for (const Index size : sizes) numbers += size * size;
    const double rows = double(X.rows), count = double(entries.size());
    const double width = double(numbers) / count;
    return double(filled) >= kLeastFill * rows * count &&
           width <= std::min(kWidthPerRoot * std::sqrt(rows), kWidthPerRow * rows) &&
           numbers <= std::max(X.rows * X.columns, kAllowance);
  }

  // On the `entries`, which ascend. `norms` has the size of each entry's column.
  ClassBlocks(const SoftmaxHessian& hessian, List entries, const Values& norms)
      : X_(hessian.design()),
        outputs_(std::ssize(norms) / X_.columns),
        blocks_(outputs_),
        place_(norms.size(), -1),
        roots_(norms.size(), 0.0) {
    for (const Index e : entries) place_[e] = block_of(e).size++;
    for (Block& block : blocks_) block.image.assign(block.size, 0.0);
    // One reading of X fills as many samples as the allowance holds.
    for (Index first = 0; first < outputs_;) {
      std::vector<Sample> samples;
      Index numbers = 0, work = 0;
      for (Index k = first; k < outputs_ && numbers < kAllowance; ++k) {
        const Sample& sample =
            samples.emplace_back(draw(hessian.own_curvature(k), blocks_[k].size));
        numbers += std::ssize(sample.columns);
        work += std::ssize(sample.columns) * blocks_[k].size / 2;
      }
      fill(samples, first, entries, norms);
      share_out(std::ssize(samples), shares_of(double(work), X_.threads),
                [&](Index begin, Index end) {
                  for (Index b = begin; b < end; ++b) correlate(samples[b], blocks_[first + b]);
                });
      first += std::ssize(samples);
    }
  }

  bool covers(Index e) const { return place_[e] >= 0; }
  void set_diagonal(Index e, double diagonal) { roots_[e] = std::sqrt(diagonal); }

  // Factors B + diag(ridge) on the entries `free`, for `solve`.
  void factor(List free, const Values& ridge) {
    for (Block& block : blocks_) block.places.clear();
    for (Index a = 0; a < std::ssize(free); ++a) block_of(free[a]).places.push_back(a);
    double work = 0;
    for (const Block& block : blocks_) work += std::pow(double(block.places.size()), 3) / 6;
    share_out(std::ssize(blocks_), shares_of(work, X_.threads), [&](Index begin, Index end) {
      for (Index b = begin; b < end; ++b) factor(blocks_[b], free, ridge);
    });
  }
  // z += (B + diag(ridge))⁻¹·r.
  void solve(const Values& r, Values& z) const {
    Values part;
    for (const Block& block : blocks_) {
      part.resize(block.places.size());
      for (size_t at = 0; const Index a : block.places) part[at++] = r[a];
      block.factor.solve(part.data());
      for (size_t at = 0; const Index a : block.places) z[a] += part[at++];
    }
  }

  void block(List rows, List columns, double* out) override {
    for (const Index b : columns) {
      for (const Index a : rows)
        *out++ =
            a % outputs_ == b % outputs_ ? roots_[a] * correlations(b)[place_[a]] * roots_[b] : 0;
    }
  }
  double diagonal(Index e) override { return square(roots_[e]); }
  void set(List list, const double* moves) override {
    for (Block& block : blocks_) std::ranges::fill(block.image, 0.0);
    for (size_t a = 0; a < list.size(); ++a) add(list[a], moves[a]);
    energy_ = 0;
    for (size_t a = 0; a < list.size(); ++a) energy_ += moves[a] * slope(list[a]);
  }
  void add(Index e, double move) override {
    Values& image = block_of(e).image;
    const float* const row = correlations(e);
    const double scaled = roots_[e] * move;
    for (size_t a = 0; a < image.size(); ++a) image[a] += scaled * row[a];
  }
  double slope(Index e) override { return roots_[e] * block_of(e).image[place_[e]]; }
  double energy() override { return energy_; }
  bool has_rows() const override { return false; }

 private:
  using Floats = std::vector<float, Aligned<float>>;

  // With a smaller share of non-zeros in X, its products are cheaper than the blocks' solves.
  static constexpr double kLeastFill = 0.25;
  // To factor a block of 8·√rows features costs about as much as the products with H that it saves.
  // And to solve with one of a quarter as many features as rows costs as much as a product.
  static constexpr double kWidthPerRoot = 8, kWidthPerRow = 0.25;
  static constexpr Index kAllowance = Index(1) << 22;  // numbers, however small X is
  // With fewer rows in a sample, its noise costs more iterations than the rows would have.
  static constexpr Index kRowsPerFeature = 3;
  // Correlations shrink by this share, so that a sample is never singular.
  static constexpr double kShrinkage = 1e-3;
  static constexpr Index kTile = kWidth == 8 ? 4 : 3;  // columns whose products fit the registers
  static constexpr Index kLanes = Index(2) * kWidth;

  struct Block {
    Index size = 0;
    Floats correlations;
    Values image;  // of the correlations
    Factor factor;
    Indices places;  // of the factor's members among the free entries
  };
  struct Sample {
    Indices rows;
    Values roots;  // of the rows' weights
    Index length = 0;
    Floats columns;
  };

  Block& block_of(Index e) { return blocks_[e % outputs_]; }
  const float* correlations(Index e) {
    const Block& block = block_of(e);
    return &block.correlations[place_[e] * block.size];
  }

  // No pivot falls below the shrinkage, so the factor never asks this Hessian for anything.
  void factor(Block& block, List free, const Values& ridge) {
    block.factor.reset(*this);
    Values column;
    for (const Index a : std::exchange(block.places, {})) {
      const Index e = free[a];
      const float* const row = correlations(e);
      column.resize(block.factor.size());
      for (size_t at = 0; const Index other : block.factor.members)
        column[at++] = roots_[other] * row[place_[other]] * roots_[e];
      if (block.factor.append(e, column, diagonal(e), ridge[a])) block.places.push_back(a);
    }
    poll();
  }

  // Takes a row whenever the running curvature passes a step, and a row above the step for sure.
  // A narrow block can afford as many rows as cost one product with X.
  Sample draw(const double* curvature, Index width) const {
    if (width == 0) return {};
    const double total = std::reduce(curvature, curvature + X_.length);
    const double step = total / double(std::max(kRowsPerFeature * width, 2 * X_.rows / width));
    Sample sample;
    double running = step / 2;
    for (Index i = 0; i < X_.rows && step > 0; ++i) {
      running += std::min(curvature[i], step);
      if (running < step) continue;
      running -= step;
      sample.rows.push_back(i);
      sample.roots.push_back(std::sqrt(std::max(curvature[i], step) / total));
    }
    sample.length = padded(std::ssize(sample.rows) + 1);
    sample.columns.assign(sample.length * (width + kTile), 0.0F);
    return sample;
  }

  // Copies their rows of X into the samples of the classes from `first` on.
  void fill(std::vector<Sample>& samples, Index first, List entries, const Values& norms) const {
    Indices own;
    std::ranges::copy_if(entries, std::back_inserter(own), [&](Index e) {
      return e % outputs_ >= first && e % outputs_ < first + std::ssize(samples);
    });
    Values x(X_.height);
    Indices begins, ends(samples.size(), 0);  // of each sample's rows in the panel
    for (Index top = 0; top < X_.length; top += X_.height) {
      begins = ends;
      for (size_t b = 0; b < samples.size(); ++b) {
        const Indices& rows = samples[b].rows;
        ends[b] = std::ranges::lower_bound(rows, top + X_.height) - rows.begin();
      }
      Index next = 0;  // the first entry after the feature that x holds
      for (const Index e : own) {
        if (e >= next) {
          read_column(X_, top, e / outputs_, x.data());
          next = (e / outputs_ + 1) * outputs_;
        }
        const Index b = e + outputs_ - next - first;
        Sample& sample = samples[b];
        float* const column = &sample.columns[place_[e] * sample.length];
        const double unit = divide(1, norms[e]);
        for (Index a = begins[b]; a < ends[b]; ++a)
          column[a] = float(x[sample.rows[a] - top] * sample.roots[a] * unit);
      }
      poll();
    }
  }

  static void correlate(const Sample& sample, Block& block) {
    using Lanes = float __attribute__((vector_size(4 * kLanes), may_alias));
    const Index size = block.size, length = sample.length / kLanes;
    const auto* const columns = reinterpret_cast<const Lanes*>(sample.columns.data());
    Floats& products = block.correlations;
    products.resize(size * size);
    for (Index a = 0; a < size; a += kTile) {
      for (Index b = 0; b <= a; b += kTile) {
        Lanes sums[kTile][kTile] = {};
        for (Index i = 0; i < length; ++i) {
          for (Index u = 0; u < kTile; ++u) {
            for (Index v = 0; v < kTile; ++v)
              sums[u][v] += columns[(a + u) * length + i] * columns[(b + v) * length + i];
          }
        }
#pragma GCC unroll 4
        for (Index u = 0; u < kTile; ++u) {
#pragma GCC unroll 4
          for (Index v = 0; v < kTile; ++v) {
            if (a + u < size && b + v < size) products[(a + u) * size + b + v] = sum(sums[u][v]);
          }
        }
      }
    }
    Values units(size);
    for (Index a = 0; a < size; ++a) {
      // A column that is all but missing from the sample has no correlations to go by.
      const float squares = products[a * size + a];
      units[a] = squares > 1e-30F && squares < 1e30F ? std::sqrt((1 - kShrinkage) / squares) : 0;
      for (Index b = 0; b < a; ++b) {
        const double unit = units[a] * units[b];
        products[a * size + b] = unit > 0 ? float(products[a * size + b] * unit) : 0;
        products[b * size + a] = products[a * size + b];
      }
      products[a * size + a] = 1;
    }
    poll();
  }

  const Design& X_;
  Index outputs_;
  std::vector<Block> blocks_;
  Indices place_;  // of each entry in its class's block, or −1
  Values roots_;   // of H's diagonal
  double energy_ = 0;
};

}  // namespace jaxreg
