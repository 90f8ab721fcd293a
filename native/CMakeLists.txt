# One library of kernels for each instruction set, and one that tells which of them a CPU can run. Python loads them
# with ctypes, so they depend on neither Python nor ggml. Separate libraries keep the linker from sharing an inline
# function between instruction sets.
cmake_minimum_required(VERSION 3.20)
project(unspool LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)  # as where llama.cpp comes from a prebuilt wheel
  message(STATUS "There is no C++ compiler: Unspool will use llama.cpp's own kernels.")
  return()
endif()
enable_language(CXX)

option(UNSPOOL_WERROR "Treat warnings as errors" $ENV{UNSPOOL_WERROR})
set(UNSPOOL_RUNNER "" CACHE STRING "Build only the tests' runner, for this instruction set")
option(UNSPOOL_EMULATE "Build the runner for AVX-512 on plain C++, for a CPU that lacks it" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

if(WIN32 OR NOT CMAKE_SIZEOF_VOID_P EQUAL 8 OR (CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 9))
  set(instruction_sets)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64)$")
  set(instruction_sets avx2 avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$" AND (APPLE OR CMAKE_SYSTEM_NAME STREQUAL Linux))
  set(instruction_sets neon)
endif()
if(NOT instruction_sets)
  message(STATUS "There are no kernels for this platform: Unspool will use llama.cpp's own.")
  return()
endif()

set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
set(neon_flags -march=armv8.2-a+dotprod)
set(kernels
  attention/attention.cpp attention/kernel.cpp attention/visibility.cpp matmul/kernel.cpp matmul/matmul.cpp
  rope.cpp rowwise.cpp sampling.cpp schedule.cpp session.cpp
)

file(GLOB formats CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} matmul/formats/*.h)
list(JOIN formats "\"\n#include \"" formats)
file(GENERATE OUTPUT all_formats.h CONTENT "#include \"${formats}\"\n")

find_package(Threads REQUIRED)
# A product is fused with a sum only where the code says so, so that every path rounds alike.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra $<$<BOOL:${UNSPOOL_WERROR}>:-Werror>)

function(build_for target instruction_set)
  string(TOUPPER ${instruction_set} name)
  target_compile_definitions(${target} PRIVATE UNSPOOL_${name})
  target_compile_options(${target} PRIVATE ${${instruction_set}_flags})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR})
  target_link_libraries(${target} PRIVATE Threads::Threads)
endfunction()

if(UNSPOOL_RUNNER)
  add_executable(runner tests/runner.cpp ${kernels})
  if(UNSPOOL_EMULATE)
    set(avx512_flags ${avx2_flags} -I${PROJECT_SOURCE_DIR}/tests/emulated -Wno-psabi)
  endif()
  build_for(runner ${UNSPOOL_RUNNER})
  return()
endif()

add_library(cpu MODULE cpu.cpp)
foreach(instruction_set ${instruction_sets})
  add_library(${instruction_set} MODULE hook.cpp ${kernels})
  build_for(${instruction_set} ${instruction_set})
endforeach()
set_target_properties(cpu ${instruction_sets} PROPERTIES PREFIX libunspool_ SUFFIX .so)
install(TARGETS cpu ${instruction_sets} LIBRARY DESTINATION unspool/_native)
