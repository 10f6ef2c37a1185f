# Steps that the tests of an outside project share.
cmake_minimum_required(VERSION 3.25)
file(REMOVE_RECURSE ${WORK})
file(MAKE_DIRECTORY ${WORK})
set(ENV{CXX} ${CXX})

function(run)
  execute_process(COMMAND ${ARGN} WORKING_DIRECTORY ${WORK} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

# Configures the project in outside/ with the given options, builds it, and runs its program.
function(try_outside_project)
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  file(WRITE ${WORK}/cache.cmake "set(CMAKE_PREFIX_PATH \"${PREFIX_PATH}\" CACHE STRING \"\")")
  run(${CMAKE_COMMAND} -S ${SOURCE}/tests/project/outside -B build -C cache.cmake ${ARGN})
  run(${CMAKE_COMMAND} --build build --parallel ${cores} --target outside)
  run(${WORK}/build/outside)
  file(READ ${WORK}/build/inherited-options.txt options)
  if(options MATCHES "(^|;)-[WOmf]")
    message(FATAL_ERROR "The user's program inherits compiler options: ${options}")
  endif()
endfunction()
