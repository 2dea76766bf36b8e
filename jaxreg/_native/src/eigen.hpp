// The eigenvalues and eigenvectors of a small symmetric matrix, by Jacobi's rotations.
#pragma once

#include <utility>

#include "vectors.hpp"

namespace jaxreg {

struct Eigen {
  Values values, vectors;  // each vector is a row

  // To about seven digits of the largest value.
  Eigen(Values matrix, Index size) : values(size), vectors(matrix.size(), 0.0) {
    auto at = [&](Index i, Index j) -> double& { return matrix[i * size + j]; };
    double trace = 0;
    for (Index i = 0; i < size; ++i) {
      vectors[i * size + i] = 1;
      trace += std::abs(at(i, i));
    }
    for (bool is_diagonal = false; !std::exchange(is_diagonal, true);) {
      for (Index i = 0; i < size; ++i) {
        for (Index j = 0; j < i; ++j) {
          if (!(std::abs(at(i, j)) > 1e-8 * trace)) continue;
          is_diagonal = false;
          const double ratio = (at(j, j) - at(i, i)) / (2 * at(i, j));
          const double tangent = 1 / (ratio + std::copysign(std::sqrt(1 + ratio * ratio), ratio));
          const double cosine = 1 / std::sqrt(1 + tangent * tangent), sine = tangent * cosine;
          auto rotate = [&](double& a, double& b) {
            const double old = std::exchange(a, cosine * a - sine * b);
            b = sine * old + cosine * b;
          };
          for (Index k = 0; k < size; ++k) rotate(at(i, k), at(j, k));
          for (Index k = 0; k < size; ++k) rotate(at(k, i), at(k, j));
          for (Index k = 0; k < size; ++k) rotate(vectors[i * size + k], vectors[j * size + k]);
        }
      }
    }
    for (Index i = 0; i < size; ++i) values[i] = at(i, i);
  }
};

}  // namespace jaxreg
