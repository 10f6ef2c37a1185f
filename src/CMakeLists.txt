add_library(dtensor_core INTERFACE)
target_include_directories(dtensor_core INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(dtensor_core INTERFACE cxx_std_20)
target_link_libraries(dtensor_core INTERFACE fmt::fmt xxHash::header Threads::Threads)
dtensor_library(dtensor_core core)

# The definitions of dtensor::core, compiled once.
dtensor_sources(sources core)
add_library(dtensor_compiled ${sources})
target_compile_definitions(dtensor_compiled PUBLIC DTENSOR_COMPILED)
target_link_libraries(dtensor_compiled PUBLIC dtensor_core)
dtensor_library(dtensor_compiled compiled)

add_subdirectory(cpu)
add_subdirectory(io)
target_link_libraries(dtensor PUBLIC dtensor_io)
add_subdirectory(tool)
if(DTENSOR_USE_MPI AND MPI_CXX_FOUND)
  add_subdirectory(mpi)
endif()

option(DTENSOR_USE_CUDA "Build dtensor::cuda, if the CUDA toolkit is installed" ON)
if(DTENSOR_USE_CUDA)
  find_package(CUDAToolkit 12.4 QUIET)
endif()
if(DTENSOR_USE_CUDA AND CUDAToolkit_FOUND)
  add_subdirectory(cuda)
endif()
