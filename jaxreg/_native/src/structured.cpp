// The solver for penalties with a structure. It is compiled apart from the data that it reads.
#include "structured/scales.hpp"

namespace jaxreg {

void follow_structured(const Setting& setting, const Structure& structure, View lams, double tol,
                       Index max_steps, const std::function<void(Index, const Ending&)>& record) {
  Solver solver(setting, structure, max_steps);
  for (Index k = 0; k < std::ssize(lams); ++k) {
    const double lam = lams[k];
    record(k,
           solver.solve(structure.sweeps_bound ? Strength{1, 1, lam} : Strength{lam, lam, 1}, tol));
  }
}

Scales structured_scales(const Setting& setting, const Structure& structure, Index max_steps) {
  Solver solver(setting, structure, max_steps);
  return ScaleSearch(solver).scales();
}

}  // namespace jaxreg
