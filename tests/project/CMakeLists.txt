# Tests of the project as a whole: its structure, its manual, and the ways in which other projects use it.

# Adds a test that runs the script of the same name, with the definitions that follow.
function(dtensor_project_test name)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR}
    -DWORK=${CMAKE_CURRENT_BINARY_DIR}/${name} -DCXX=${CMAKE_CXX_COMPILER} "-DPREFIX_PATH=${CMAKE_PREFIX_PATH}" ${ARGN}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/${name}.cmake)
  set_tests_properties(${name} PROPERTIES LABELS project SKIP_REGULAR_EXPRESSION "SKIPPED:")
endfunction()

dtensor_project_test(structure)
dtensor_project_test(chart)
dtensor_project_test(downloads)
dtensor_project_test(same_losses)

add_library(dtensor_user_file OBJECT outside/main.cpp)
target_link_libraries(dtensor_user_file PRIVATE dtensor::dtensor)
target_compile_options(dtensor_user_file PRIVATE -O0)
dtensor_strict(dtensor_user_file)

# Only the linters read these here. The test `installed` builds them as a user would.
function(dtensor_outside_file component name)
  if(TARGET dtensor::${component})
    add_library(dtensor_outside_${name} OBJECT EXCLUDE_FROM_ALL outside/${name}.cpp)
    target_link_libraries(dtensor_outside_${name} PRIVATE dtensor::${component})
  endif()
endfunction()
dtensor_outside_file(mpi ranks)
dtensor_outside_file(onnx importer)
dtensor_outside_file(llm writer)

add_executable(dtensor_headers_only headers_only.cpp)
target_include_directories(dtensor_headers_only PRIVATE ..)
target_link_libraries(dtensor_headers_only PRIVATE dtensor::core)
dtensor_test_code(dtensor_headers_only)
set_target_properties(dtensor_headers_only PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_test(NAME headers_only COMMAND dtensor_headers_only)
set_tests_properties(headers_only PROPERTIES LABELS project)

dtensor_project_test(symbols -DNM=${CMAKE_NM} -DOBJECT=$<TARGET_OBJECTS:dtensor_user_file>
  -DLIBRARY=$<TARGET_FILE:dtensor_compiled> -DHEADERS_ONLY=$<TARGET_OBJECTS:dtensor_headers_only>)

# Adds a test that `name`.cpp does not compile, and that the compiler's output matches `message`.
function(dtensor_refusal_test name message)
  add_library(dtensor_${name} OBJECT EXCLUDE_FROM_ALL ${name}.cpp)
  target_link_libraries(dtensor_${name} PRIVATE dtensor::dtensor)
  set_target_properties(dtensor_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} --build ${PROJECT_BINARY_DIR} --target dtensor_${name})
  set_tests_properties(${name} PROPERTIES LABELS project RESOURCE_LOCK build PASS_REGULAR_EXPRESSION "${message}")
endfunction()

dtensor_refusal_test(plain_double "error: static[_ ]assert[^\n]*Static")
dtensor_refusal_test(incomplete_backend "synchronize[(][)][^ ]* (is|would be) invalid")

if(DTENSOR_INSTALL)
  dtensor_project_test(installed -DLIBDIR=${CMAKE_INSTALL_LIBDIR} -DVERSION=${PROJECT_VERSION}
    -DWITH_MPI=$<TARGET_EXISTS:dtensor::mpi> -DMPIEXEC=${MPIEXEC_EXECUTABLE} -DWITH_ONNX=$<TARGET_EXISTS:dtensor::onnx>
    -DWITH_LLM=$<TARGET_EXISTS:dtensor::llm>)
endif()
dtensor_project_test(fetched)
set_tests_properties(fetched PROPERTIES RUN_SERIAL ON)

include(samples.cmake)
