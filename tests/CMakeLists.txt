add_library(dtensor_test_main STATIC support/main.cpp)
target_include_directories(dtensor_test_main PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(dtensor_test_main PUBLIC Catch2::Catch2 dtensor_compiled)

# Builds the sources of `folder` into test_<folder>, linked with the libraries that follow.
function(dtensor_test folder)
  dtensor_sources(sources ${folder})
  add_executable(test_${folder} ${sources})
  target_link_libraries(test_${folder} PRIVATE dtensor_test_main ${ARGN})
  dtensor_strict(test_${folder})
  add_test(NAME ${folder} COMMAND test_${folder})
endfunction()
