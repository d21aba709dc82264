cmake_minimum_required(VERSION 3.24)
project(xfused LANGUAGES CXX)

set(XFUSED_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO (if nvcc works)")
set(XFUSED_INSTRUCTION_SETS "" CACHE STRING "CPU instruction sets to build; empty for all")
option(XFUSED_EMULATOR "Build the tests' equipment: the CUDA emulator and the kernel server" OFF)
option(XFUSED_REFUSE_SPILLS "Fail if a CUDA kernel spills registers or uses local memory" OFF)
option(XFUSED_BINDING "Build the Python extension; the kernel server needs none" ON)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(backends ${PROJECT_SOURCE_DIR}/xfused/backends)
file(GLOB cpu_sources CONFIGURE_DEPENDS ${backends}/cpu/*.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS ${backends}/cuda/*.cu)

# The binding is the only Python extension. It loads kernel libraries through a C interface.
if(XFUSED_BINDING)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_binding NOMINSIZE xfused/binding/module.cpp)
  target_include_directories(_binding PRIVATE xfused)
  # Without it nanobind checks the GIL at every change of a reference count.
  target_compile_definitions(nanobind-static PUBLIC NDEBUG)
  install(TARGETS _binding LIBRARY DESTINATION xfused)
endif()

function(xfused_kernel_library name)
  add_library(${name} MODULE ${ARGN} ${backends}/native/exports.cpp)
  set_target_properties(${name} PROPERTIES SUFFIX .so)
  target_include_directories(${name} PRIVATE ${backends})
  target_compile_options(${name} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-psabi -Wno-maybe-uninitialized -Wno-uninitialized
                              -ffp-contract=off -fno-math-errno>)
endfunction()

# One library per instruction set, so that no inline function can leak from one into another.
set(flags_baseline "")
set(flags_avx2 -mavx2 -mfma -mf16c -mbmi2)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(flags_avx512_bf16 ${flags_avx512} -mavx512bf16)
set(instruction_sets ${XFUSED_INSTRUCTION_SETS})
if(NOT instruction_sets)
  set(instruction_sets baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND instruction_sets avx2 avx512)
    include(CheckCXXCompilerFlag)
    check_cxx_compiler_flag(-mavx512bf16 compiler_has_bf16)
    if(compiler_has_bf16)
      list(APPEND instruction_sets avx512_bf16)
    endif()
  endif()
endif()

# GCC leaves each vector's long chain of arithmetic in one piece unless asked to interleave them.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set_source_files_properties(${backends}/cpu/elementwise.cpp ${backends}/cpu/elementwise_grad.cpp
                              ${backends}/cpu/softmax.cpp
                              PROPERTIES COMPILE_OPTIONS "-fschedule-insns;-fsched-pressure")
endif()

find_package(OpenMP COMPONENTS CXX)
foreach(isa ${instruction_sets})
  xfused_kernel_library(xfused_cpu_${isa} ${cpu_sources})
  target_compile_options(xfused_cpu_${isa} PRIVATE ${flags_${isa}})
  target_link_libraries(xfused_cpu_${isa} PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  install(TARGETS xfused_cpu_${isa} LIBRARY DESTINATION xfused)
endforeach()

if(XFUSED_CUDA STREQUAL AUTO)
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(XFUSED_CUDA OFF)
  endif()
endif()
if(XFUSED_CUDA)
  # sm_80 code also runs on 8.6 and 8.9. Newer cards compile sm_90's PTX when they first load it.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
    message(WARNING "The CUDA kernels need nvcc 11.8 or later, and are left out")
  else()
    xfused_kernel_library(xfused_cuda ${cuda_sources})
    set_target_properties(xfused_cuda PROPERTIES
      CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
    target_compile_options(xfused_cuda PRIVATE
      $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false --expt-relaxed-constexpr>)
    if(XFUSED_EMULATOR)  # the tests read the PTX
      target_compile_options(xfused_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--no-compress>)
    endif()
    if(XFUSED_REFUSE_SPILLS)
      target_compile_options(xfused_cuda PRIVATE
        "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=-warn-spills,-warn-lmem-usage,-Werror>")
    endif()
    install(TARGETS xfused_cuda LIBRARY DESTINATION xfused)
  endif()
endif()

if(XFUSED_EMULATOR)
  add_subdirectory(tests/cuda_shim)
  add_subdirectory(tests/kernel_server)
endif()
