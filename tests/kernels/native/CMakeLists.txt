cmake_minimum_required(VERSION 3.25)
project(digests LANGUAGES CXX)

include(../../../qpasses/kernels/native/cpu.cmake)
add_executable(digests digests.cpp)
target_compile_options(digests PRIVATE -ffp-contract=off)
target_link_libraries(digests PRIVATE cpu)
