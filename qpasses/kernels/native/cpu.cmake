# The CPU kernels, as the library `cpu`. It needs no Python, so it also builds for a cross-compiled check.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra)
find_package(Threads REQUIRED)

# Only isa.cpp is built for more than the architecture's baseline, and cpu.cpp picks at run time.
add_library(cpu STATIC ${CMAKE_CURRENT_LIST_DIR}/cpu.cpp)
target_include_directories(cpu PUBLIC ${CMAKE_CURRENT_LIST_DIR})
target_link_libraries(cpu PUBLIC Threads::Threads)

function(add_isa name)
  add_library(${name} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/isa.cpp)
  target_compile_definitions(${name} PRIVATE QPASSES_ISA=${name})
  # A fused multiply-add rounds once where torch rounds twice.
  target_compile_options(${name} PRIVATE -ffp-contract=off -fno-fast-math ${ARGN})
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
