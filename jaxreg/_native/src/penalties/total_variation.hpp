// Σ |xᵢ₊₁ − xᵢ| along chains of entries. Its prox is by dynamic programming (Johnson, 2013).
#pragma once

#include "block.hpp"

namespace jaxreg {

class TotalVariation final : public Block {
 public:
  // `chains` holds the entries of one chain after another. Each has `length` of them.
  TotalVariation(List chains, Index length)
      : Block(std::ssize(chains)), chains_(chains.begin(), chains.end()), length_(length) {
    leads = true;
    keeps_zeros = false;
  }

  double value(View x) const override {
    double total = 0;
    for (Index first = 0; first < size; first += length_) {
      for (Index i = first + 1; i < first + length_; ++i)
        total += std::abs(x[chains_[i]] - x[chains_[i - 1]]);
    }
    return total;
  }

  // Any steps would do, but the prox of an L1 term follows exactly only if they are equal.
  void metric(Span steps) const override { equalize(steps, chains_); }

  void prox(Span x, View steps, const Strength& strength, Face& face) const override {
    const double width = strength.lam * std::ranges::max(steps);
    for (Index first = 0; first < size; first += length_) {
      const List chain = List(chains_).subspan(first, length_);
      set_levels(chain, rough_levels(chain, x, steps, width), width, x, steps, face);
    }
  }

 private:
  // slope·z + offset: a piece of a derivative, or the change from one piece to the next.
  struct Line {
    double slope, offset;
    double at(double z) const { return slope * z + offset; }
    double root(double height) const { return (height - offset) / slope; }
    Line operator+(Line other) const { return {slope + other.slope, offset + other.offset}; }
    Line operator-(Line other) const { return {slope - other.slope, offset - other.offset}; }
  };
  struct Knot {
    double place;
    Line change;
  };

  // The best cost of the entries so far, as a function of the next, has a piecewise linear
  // derivative within ±width. Each entry follows its successor between the ends of that range.
  static Values rough_levels(List chain, View x, View steps, double width) {
    const Index n = std::ssize(chain);
    std::vector<Knot> knots(2 * n + 1);
    Values low(n), high(n);
    Index front = n, back = n;
    for (Index i = 0; i < n; ++i) {
      const double here = x[chain[i]], before = i > 0 ? width : 0, after = i + 1 < n ? width : 0;
      if (steps[chain[i]] == 0) {
        low[i] = high[i] = here;
        front = n;
        back = n + 1;
        knots[front] = {here, {0, 2 * width}};
        continue;
      }
      Line left{1, -here - before}, right{1, -here + before};
      double least = -kInfinity, most = kInfinity;
      for (; front < back && left.at(knots[front].place) < -after; ++front) {
        least = knots[front].place;
        left = left + knots[front].change;
      }
      for (; front < back && right.at(knots[back - 1].place) > after; --back) {
        most = knots[back - 1].place;
        right = right - knots[back - 1].change;
      }
      low[i] = std::min(std::max(left.root(-after), least), most);
      high[i] = std::max(std::min(right.root(after), most), low[i]);
      knots[--front] = {low[i], left - Line{0, -after}};
      knots[back++] = {high[i], Line{0, after} - right};
    }
    for (Index i = n - 2; i >= 0; --i) low[i] = std::min(std::max(low[i + 1], low[i]), high[i]);
    return low;
  }

  // Each run of equal `levels` has a closed form, which is free of the rounding that they gathered.
  static void set_levels(List chain, const Values& levels, double width, Span x, View steps,
                         Face& face) {
    const Index n = std::ssize(chain);
    for (Index begin = 0, end = 0; begin < n; begin = end) {
      const double rough = levels[begin];
      double excess = 0;
      bool is_held = false;
      for (; end < n && (end == begin || levels[end] == rough); ++end) {
        excess += x[chain[end]] - rough;
        is_held |= steps[chain[end]] == 0;
      }
      const double subgradient = (begin > 0 ? sign(levels[begin - 1] - rough) : 0) +
                                 (end < n ? sign(levels[end] - rough) : 0);
      const double level =
          is_held ? rough : rough + (excess + subgradient * width) / double(end - begin);
      for (const Index e : chain.subspan(begin, end - begin)) {
        x[e] = level;
        face.leader[e] = is_held ? Face::kHeld : chain[begin];
      }
    }
  }

  Indices chains_;
  Index length_;
};

}  // namespace jaxreg
