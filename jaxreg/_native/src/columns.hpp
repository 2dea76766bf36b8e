// The data of a batch of problems on the rows, and what each one's weights make of the columns.
#pragma once

#include "problem.hpp"

namespace jaxreg {

// What the problems of a batch share. Arrays are padded, with the outputs one after another.
struct Data {
  const Design& X;
  const Loss& loss;
  Index outputs;
  Values y, offset;   // the offset is empty if there is none
  Values level;       // already taken off y
  Values least;       // each row's infimum, in each output or in all; empty if it is not known
  Values intercepts;  // to start from; empty if the usual links are to be tried
  bool fit_intercept, standardize;
  bool shares_hessian;

  // A loss that is called back keeps to the caller's thread.
  Index threads() const { return loss.is_additive ? X.threads : 1; }
};

// Each column's weighted moments.
struct Columns {
  // `given` has a row of weights for each output, if they are `by_output`, or else one for all.
  Columns(const Data& data, const double* given, bool by_output)
      : weights(data.X.length * data.outputs, 0.0) {
    const Design& X = data.X;
    for (Index k = 0; k < data.outputs; ++k)
      X.arrange(given + (by_output ? k * X.rows : 0), &weights[k * X.length]);
    if (const Probed* probed = X.probed()) {  // which is centred for these very weights
      for (const double norm : probed->norms) norms.insert(norms.end(), data.outputs, norm);
      for (Index j = 0; j + 1 < X.columns; ++j) {
        if (probed->norms[j] == 0) idle.push_back(j);
      }
      scale.assign(X.columns - 1, 1.0);
      means.assign(X.columns - 1, 0.0);
      return;
    }
    Values pooled(weights.begin(), weights.begin() + X.length);
    for (Index k = 1; k < data.outputs && by_output; ++k) {
      for (Index i = 0; i < X.rows; ++i)
        pooled[i] += (weights[k * X.length + i] - pooled[i]) / double(k + 1);
    }
    const Index pivot = std::ranges::max_element(pooled) - pooled.begin();
    Values column, all_squares(X.columns);
    means.resize(X.columns);
    X.moments(pooled.data(), means.data(), all_squares.data());
    norms.reserve(X.columns * data.outputs);
    scale.reserve(X.columns);
    for (Index j = 0; j < X.columns; ++j) {
      const double mean = means[j];
      const double squares = std::max(all_squares[j], mean != 0 ? kLeastSquares : 0);
      double variance = squares - mean * mean;
      if (variance < 1e-4 * squares && j + 1 < X.columns) {  // again, with no cancellation
        column.assign(X.length, 0.0);
        X.axpy(j, 1, nullptr, column.data());
        double first = 0, second = 0;
        for (Index i = 0; i < X.rows; ++i) {
          const double miss = pooled[i] > 0 ? column[i] - column[pivot] : 0;
          first += pooled[i] * miss, second += pooled[i] * miss * miss;
        }
        variance = second - first * first;
      }
      for (Index k = 0; k < data.outputs; ++k) {
        const double own = by_output ? X.squares(j, &weights[k * X.length]) : squares;
        norms.push_back(std::sqrt(std::max(own, squares > 0 ? kLeastSquares : 0)));
      }
      if (j + 1 == X.columns) break;
      scale.push_back(data.standardize && variance > 0 ? std::sqrt(variance) : 1);
      if (squares == 0 || (data.fit_intercept && variance <= 0)) idle.push_back(j);
      if (j % 64 == 0) poll();
    }
  }
  Values weights, norms, scale, means;
  Indices idle;  // the columns that are 0, or only repeat the intercept
};

}  // namespace jaxreg
