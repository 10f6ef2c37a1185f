dtensor_sources(sources .)
add_library(dtensor_io ${sources})
dtensor_library(dtensor_io io)
target_link_libraries(dtensor_io PUBLIC dtensor_compiled PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set_source_files_properties(xxh3_avx2.cpp PROPERTIES COMPILE_OPTIONS "-O2;-mavx2")
  # GCC 12 takes the undefined vectors of its own intrinsics for uninitialised ones.
  set_source_files_properties(xxh3_avx512.cpp PROPERTIES COMPILE_OPTIONS
    "-O2;-mavx512f;-Wno-uninitialized;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")
endif()

dtensor_link_if_found(dtensor_io ZLIB zlib.h z "Read and write .npz files, if zlib is installed")
