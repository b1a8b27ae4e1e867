cmake_minimum_required(VERSION 3.26)
project(sidelight LANGUAGES C)

if(MSVC)
  message(FATAL_ERROR "The kernels use GCC's vector types: set CC=clang and CMAKE_GENERATOR=Ninja.")
elseif(WIN32)
  # CPU detection lives in Clang's runtime, which it does not link by itself on Windows.
  add_link_options(--rtlib=compiler-rt)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(SIDELIGHT_PARTS "sampling;preload;nucleus;gemm;probes;proxy" CACHE STRING "Folders of native/ to build")
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)

# A private extension module on the stable ABI, so that one wheel serves every Python from 3.11.
function(sidelight_module target)
  cmake_parse_arguments(PARSE_ARGV 1 MODULE "" "DESTINATION;NAME" "SOURCES")
  python_add_library(${target} MODULE USE_SABI 3.11 WITH_SOABI ${MODULE_SOURCES})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${MODULE_NAME})
  target_compile_options(${target} PRIVATE -Wall -Wextra)
  install(TARGETS ${target} DESTINATION ${MODULE_DESTINATION})
endfunction()

foreach(part IN LISTS SIDELIGHT_PARTS)
  add_subdirectory(native/${part})
endforeach()
