cmake_minimum_required(VERSION 3.25)
project(dtensor VERSION 0.1.0 DESCRIPTION "Sharded tensors for C++" LANGUAGES CXX)

option(DTENSOR_BUILD_TESTS "Build the tests and dtensor-conformance" ${PROJECT_IS_TOP_LEVEL})
option(DTENSOR_BUILD_EXAMPLES "Build the examples and dtensor-bench" ${PROJECT_IS_TOP_LEVEL})
option(DTENSOR_WARNINGS_AS_ERRORS "Fail the build on a warning" OFF)

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  set(CMAKE_CXX_EXTENSIONS OFF)
endif()

include(cmake/dependencies.cmake)
include(cmake/targets.cmake)

add_subdirectory(src)
if(DTENSOR_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
