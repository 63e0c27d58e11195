cmake_minimum_required(VERSION 3.25)
project(qpasses LANGUAGES C CXX)

include(cpu.cmake)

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
