cmake_minimum_required(VERSION 3.18...3.31)
project(jaxreg LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The core is compiled once for each instruction set, and library.py imports the best that runs.
# clang-cl does not link the runtime that __builtin_cpu_supports needs, so it gets the baseline.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64"
   AND NOT MSVC AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  set(JAXREG_VARIANTS baseline avx2 avx512 CACHE STRING "The instruction sets to compile for")
else()
  set(JAXREG_VARIANTS baseline CACHE STRING "The instruction sets to compile for")
endif()
set(flags_avx2 -mavx2 -mfma)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
set(flags -fno-math-errno -fno-trapping-math)

option(JAXREG_SANITIZE "Stop at the first bad access to memory or undefined behaviour" OFF)
if(JAXREG_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow)
  list(APPEND flags ${sanitizers} -fno-sanitize-recover=all -fno-omit-frame-pointer -O1 -g1
       -D_GLIBCXX_ASSERTIONS)
endif()
if(MSVC)
  list(TRANSFORM flags PREPEND /clang:)
  list(APPEND flags /DNOMINMAX)
endif()

set(source ${CMAKE_CURRENT_SOURCE_DIR}/jaxreg/_native/src)
file(GLOB sources CONFIGURE_DEPENDS ${source}/*.cpp)
list(REMOVE_ITEM sources ${source}/processor.cpp)

nanobind_add_module(_processor ${source}/processor.cpp)
install(TARGETS _processor LIBRARY DESTINATION jaxreg/_native)
foreach(variant IN LISTS JAXREG_VARIANTS)
  nanobind_add_module(_${variant} NOMINSIZE ${sources})
  target_compile_definitions(_${variant} PRIVATE JAXREG_MODULE=_${variant})
  target_compile_options(_${variant} PRIVATE ${flags_${variant}} ${flags})
  target_link_options(_${variant} PRIVATE ${sanitizers})
  target_link_libraries(_${variant} PRIVATE Threads::Threads)
  install(TARGETS _${variant} LIBRARY DESTINATION jaxreg/_native)
endforeach()
