# A dependency that is not installed is fetched, whether it is built or only has headers. The archive is made here.
include(${CMAKE_CURRENT_LIST_DIR}/outside.cmake)

file(WRITE ${WORK}/abacus/include/abacus.hpp "inline int beads(int unused) { return 0; }\n")
file(WRITE ${WORK}/abacus/CMakeLists.txt [[
add_library(abacus INTERFACE)
add_library(abacus::built ALIAS abacus)
target_include_directories(abacus INTERFACE include)
]])
run(${CMAKE_COMMAND} -E tar czf abacus.tar.gz abacus)
file(SHA256 ${WORK}/abacus.tar.gz hash)

file(WRITE ${WORK}/user/main.cpp "#include <abacus.hpp>\nint main() { return beads(1); }\n")
file(CONFIGURE OUTPUT ${WORK}/user/CMakeLists.txt @ONLY CONTENT [[
cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES CXX)
set(CMAKE_PREFIX_PATH "@PREFIX_PATH@")
include("@SOURCE@/cmake/dependencies.cmake")
dtensor_require(abacus abacus::built URL "@WORK@/abacus.tar.gz" SHA256 @hash@)
dtensor_require(abacus_headers abacus::headers HEADERS include URL "@WORK@/abacus.tar.gz" SHA256 @hash@)
foreach(kind built headers)
  add_executable(${kind} main.cpp)
  target_link_libraries(${kind} PRIVATE abacus::${kind})
  target_compile_options(${kind} PRIVATE -Wunused-parameter -Werror)
endforeach()
]])
run(${CMAKE_COMMAND} -S user -B build)
run(${CMAKE_COMMAND} --build build)
