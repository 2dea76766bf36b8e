// Python's arrays as the core takes them, and the checks of their shapes.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <string>

#include "poll.hpp"
#include "threads.hpp"

namespace nb = nanobind;

namespace jaxreg {

template <class T, int kAxes>
using Array = nb::ndarray<T, nb::ndim<kAxes>, nb::c_contig, nb::device::cpu>;
template <int kAxes>
using In = Array<const double, kAxes>;
template <int kAxes>
using Out = Array<double, kAxes>;
template <class T>
using Maybe = std::optional<T>;

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string(what) + " has the wrong shape or values");
}
template <class A>
void require_shape(const A& array, std::initializer_list<Index> shape, const char* what) {
  require(std::equal(shape.begin(), shape.end(), array.shape_ptr()), what);
}
template <class A>
void require_shape(const Maybe<A>& array, std::initializer_list<Index> shape, const char* what) {
  if (array) require_shape(*array, shape, what);
}
template <class A>
auto data(const Maybe<A>& array) {
  return array ? array->data() : nullptr;
}
template <class A>
auto flat(const A& array) {
  return std::span(array.data(), array.size());
}
inline void require_below(List indices, Index least, Index end, const char* what) {
  require(std::ranges::all_of(indices, [&](Index i) { return least <= i && i < end; }), what);
}

// Runs `work` without the interpreter's lock, and now and then calls report(newly solved fits).
template <class Work>
void in_background(nb::handle report, Work work) {
  Index solved = 0;
  auto catch_up = [&] {
    const nb::gil_scoped_acquire lock;
    if (PyErr_CheckSignals()) throw nb::python_error();
    if (!report.is_none()) report(std::exchange(solved, 0));
  };
  {
    const nb::gil_scoped_release unlock;
    const Polling polling(catch_up);
    Team team;
    work(solved);
  }
  catch_up();
}

}  // namespace jaxreg
