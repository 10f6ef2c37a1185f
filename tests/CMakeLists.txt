cmake_path(SET shared_dir NORMALIZE ${PROJECT_SOURCE_DIR}/../shared)
set_source_files_properties(support/helpers.cpp PROPERTIES COMPILE_DEFINITIONS DTENSOR_SHARED_DIR="${shared_dir}")
set(skipped_exit_code 77)

add_library(dtensor_catch_main STATIC support/main.cpp)
target_compile_features(dtensor_catch_main PUBLIC cxx_std_20)
target_link_libraries(dtensor_catch_main PUBLIC Catch2::Catch2)
target_compile_options(dtensor_catch_main PRIVATE $<$<CONFIG:Release,RelWithDebInfo>:-O0>)

add_library(dtensor_test_helpers STATIC support/helpers.cpp)
target_include_directories(dtensor_test_helpers PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(dtensor_test_helpers PUBLIC dtensor_compiled)
dtensor_strict(dtensor_test_helpers)

add_library(dtensor_test_main INTERFACE)
target_link_libraries(dtensor_test_main INTERFACE dtensor_catch_main dtensor_test_helpers)

function(dtensor_test_code target)
  dtensor_strict(${target})
  # The library does the work, and optimising the assertions would triple the build.
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release,RelWithDebInfo>:-O0>)
endfunction()

# Builds the sources of `folder` into test_<folder>, linked with the libraries that follow. With EXTERNAL, the cases
# tagged [external], which skip where their data is absent, are a test of their own.
function(dtensor_test folder)
  cmake_parse_arguments(arg EXTERNAL "" "" ${ARGN})
  dtensor_sources(sources ${folder})
  add_executable(test_${folder} ${sources})
  target_link_libraries(test_${folder} PRIVATE dtensor_test_main ${arg_UNPARSED_ARGUMENTS})
  dtensor_test_code(test_${folder})
  if(arg_EXTERNAL)
    add_test(NAME ${folder} COMMAND test_${folder} ~[external])
    add_test(NAME ${folder}_external COMMAND test_${folder} [external])
    set_tests_properties(${folder}_external PROPERTIES SKIP_RETURN_CODE ${skipped_exit_code})
  else()
    add_test(NAME ${folder} COMMAND test_${folder})
  endif()
  set_tests_properties(${folder} PROPERTIES SKIP_RETURN_CODE ${skipped_exit_code})
endfunction()

dtensor_test(core)
dtensor_test(sharding)
dtensor_test(ops dtensor::dtensor)

# The cases that every backend passes. A test that links this registers its backends, as runtime/contract.cpp does.
dtensor_sources(sources contract)
add_library(dtensor_contract_cases OBJECT ${sources})
target_link_libraries(dtensor_contract_cases PRIVATE dtensor_test_main)
dtensor_test_code(dtensor_contract_cases)
add_library(dtensor_contract INTERFACE)
target_sources(dtensor_contract INTERFACE $<TARGET_OBJECTS:dtensor_contract_cases>)

dtensor_test(runtime dtensor_contract dtensor::dtensor)
dtensor_test(tensor dtensor::dtensor)
dtensor_test(sparse dtensor::dtensor)
dtensor_test(function dtensor::dtensor)
dtensor_test(interop dtensor::dtensor Eigen3::Eigen dlpack::dlpack)

dtensor_sources(sources conformance)
add_executable(dtensor-conformance ${sources})
target_link_libraries(dtensor-conformance PRIVATE dtensor::dtensor dtensor_test_helpers nlohmann_json::nlohmann_json)
dtensor_strict(dtensor-conformance)
add_test(NAME conformance COMMAND dtensor-conformance ${shared_dir}/conformance --verbose)
set_tests_properties(conformance PROPERTIES SKIP_REGULAR_EXPRESSION "holds no corpus file")
dtensor_test(cpu dtensor)
list(JOIN DTENSOR_CPU_ISAS "," built_isas)
target_compile_definitions(test_cpu PRIVATE DTENSOR_BUILT_ISAS="${built_isas}")
target_include_directories(test_cpu PRIVATE ${PROJECT_SOURCE_DIR}/src)
foreach(isa IN LISTS DTENSOR_CPU_ISAS)
  add_test(NAME cpu_symbols_${isa}
           COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa} "-DOBJECTS=$<TARGET_OBJECTS:dtensor_kernels_${isa}>"
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/cpu/check_symbols.cmake)
endforeach()
dtensor_test(dense dtensor::dtensor)
if(TARGET dtensor_gpt2)
  dtensor_test(gpt2 EXTERNAL dtensor_gpt2)
  target_compile_definitions(test_gpt2 PRIVATE DTENSOR_GPT2_REFERENCE="${CMAKE_CURRENT_SOURCE_DIR}/gpt2/reference.json")
endif()

add_test(NAME hello COMMAND hello)
set_tests_properties(hello PROPERTIES PASS_REGULAR_EXPRESSION "0, 0.*5, 12")
dtensor_test(passes dtensor::dtensor nlohmann_json::nlohmann_json)
dtensor_test(train dtensor_examples)

dtensor_test(io dtensor::dtensor nlohmann_json::nlohmann_json)
add_dependencies(test_io dtensor_tool)
target_compile_definitions(test_io PRIVATE DTENSOR_TOOL="$<TARGET_FILE:dtensor_tool>"
                                           DTENSOR_KEPT_CHECKPOINTS="${CMAKE_CURRENT_SOURCE_DIR}/io/kept")

if(TARGET dtensor::mpi)
  target_compile_definitions(dtensor-conformance PRIVATE DTENSOR_CONFORMANCE_MPI)
  target_link_libraries(dtensor-conformance PRIVATE dtensor::mpi)
  include(mpi/tests.cmake)
endif()
add_subdirectory(project)
