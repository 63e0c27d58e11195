cmake_minimum_required(VERSION 3.25)
project(qpasses LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

# The CPU kernels. Only isa.cpp is built for more than the architecture's baseline, and cpu.cpp picks at run time.
add_library(cpu STATIC cpu.cpp)
target_include_directories(cpu PUBLIC .)
target_compile_options(cpu PUBLIC -Wall -Wextra)
target_link_libraries(cpu PUBLIC Threads::Threads)

function(add_isa name)
  add_library(${name} OBJECT isa.cpp)
  target_compile_definitions(${name} PRIVATE QPASSES_ISA=${name})
  # A fused multiply-add rounds once where torch rounds twice.
  target_compile_options(${name} PRIVATE -ffp-contract=off -fno-fast-math -Wall -Wextra ${ARGN})
  target_sources(cpu PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_isa(baseline)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" QPASSES_X86)
if(QPASSES_X86)
  add_isa(avx2 -mavx2 -mf16c)
  # GCC 12 warns about its own AVX-512 headers.
  add_isa(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# glad writes Vulkan's header and a run-time loader, so the build needs no SDK and the module no driver.
set(glad ${CMAKE_CURRENT_BINARY_DIR}/glad)
add_custom_command(
  OUTPUT ${glad}/src/vulkan.c ${glad}/include/glad/vulkan.h
  COMMAND Python::Interpreter -m glad --quiet --reproducible --out-path ${glad} --api vulkan=1.1
          --extensions VK_EXT_external_memory_host c --loader)

nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS module.cpp vulkan_module.cpp device.cpp memory.cpp
                    ${glad}/src/vulkan.c ${glad}/include/glad/vulkan.h)
target_include_directories(_native SYSTEM PRIVATE ${glad}/include)
set_source_files_properties(${glad}/src/vulkan.c PROPERTIES COMPILE_OPTIONS -w)
# Vulkan's structs are meant to be mostly zeros.
target_compile_options(_native PRIVATE -Wno-missing-field-initializers)
target_link_libraries(_native PRIVATE cpu ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION qpasses/kernels)
