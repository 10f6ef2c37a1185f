# dtensor::llm and dtensor-llm. tests/CMakeLists.txt at the top adds the tests.
include(dtensorUnicodeConfig.cmake)
if(NOT dtensorUnicode_FOUND)
  set(advice "dtensor::llm needs PCRE2 and utf8proc. Install libpcre2-dev and libutf8proc-dev, or your system's names \
for them, and configure again.")
  message(NOTICE ${advice})
  foreach(program IN ITEMS dtensor-llm finetune gpt2 plan_llm)
    if(PROJECT_IS_TOP_LEVEL)
      add_custom_target(${program} COMMAND ${CMAKE_COMMAND} -E echo ${advice} COMMAND ${CMAKE_COMMAND} -E false VERBATIM)
    endif()
  endforeach()
  return()
endif()

dtensor_sources(sources src)
add_library(dtensor_llm ${sources})
target_include_directories(dtensor_llm PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(dtensor_llm PUBLIC dtensor
  PRIVATE dtensorUnicode::libraries $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
dtensor_library(dtensor_llm llm NEEDS dtensorUnicode CONFIG PATHS "\"\${CMAKE_CURRENT_LIST_DIR}/..\"" NO_DEFAULT_PATH)
if(DTENSOR_INSTALL)
  install(DIRECTORY include/dtensor TYPE INCLUDE)
  install(FILES dtensorUnicodeConfig.cmake DESTINATION ${dtensor_package_dir})
endif()

# The command line is that of the examples.
if(DTENSOR_BUILD_EXAMPLES OR DTENSOR_BUILD_TESTS)
  dtensor_sources(sources tool)
  add_executable(dtensor-llm ${sources})
  target_link_libraries(dtensor-llm PRIVATE dtensor_llm dtensor_examples)
  dtensor_program(dtensor-llm)
  dtensor_install_program(dtensor-llm)
endif()
