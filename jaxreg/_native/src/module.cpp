// The Python module. Each of the other .cpp files adds its own functions.
#include <nanobind/nanobind.h>

void bind_losses(nanobind::module_& module);
void bind_linear(nanobind::module_& module);
void bind_penalties(nanobind::module_& module);
void bind_pairs(nanobind::module_& module);
void bind_gaussians(nanobind::module_& module);
void bind_sgd(nanobind::module_& module);

#define DEFINE_MODULE(name, variable) NB_MODULE(name, variable)  // expands the name first
DEFINE_MODULE(JAXREG_MODULE, module) {
  bind_losses(module);
  bind_penalties(module);
  bind_linear(module);
  bind_pairs(module);
  bind_gaussians(module);
  bind_sgd(module);
}
