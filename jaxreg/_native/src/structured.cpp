// The solver for penalties with a structure. It is compiled apart from the data that it reads.
#include "structured/scales.hpp"

namespace jaxreg {

std::function<Ending(double)> structured_solver(const Setting& setting, const Structure& structure,
                                                double tol, Index max_steps) {
  return [solver = std::make_shared<Solver>(setting, structure, max_steps), &structure,
          tol](double lam) {
    return solver->solve(structure.sweeps_bound ? Strength{1, 1, lam} : Strength{lam, lam, 1}, tol);
  };
}

Scales structured_scales(const Setting& setting, const Structure& structure, Index max_steps) {
  Solver solver(setting, structure, max_steps);
  return ScaleSearch(solver).scales();
}

}  // namespace jaxreg
