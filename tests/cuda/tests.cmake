# Tests of the Cuda backend that need no GPU. scripts/test-cuda runs the same programs on one.
find_package(CUDAToolkit REQUIRED QUIET)
set(cuda_headers ${CUDAToolkit_INCLUDE_DIRS} $<$<BOOL:${NCCL_INCLUDE_DIR}>:${NCCL_INCLUDE_DIR}>)

# One library under the names of the four that it stands for. A program uses it if this folder is in LD_LIBRARY_PATH.
set(emulator_dir ${PROJECT_BINARY_DIR}/cuda-emulator)
# It builds hundreds of tiny kernels, which GCC does in half the time of Clang.
find_program(DTENSOR_EMULATOR_COMPILER NAMES g++ ${CMAKE_CXX_COMPILER})
dtensor_sources(sources cuda/emulator)
add_library(dtensor_cuda_emulator MODULE ${sources})
set_target_properties(dtensor_cuda_emulator PROPERTIES LIBRARY_OUTPUT_DIRECTORY $<1:${emulator_dir}>)
target_include_directories(dtensor_cuda_emulator PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(dtensor_cuda_emulator SYSTEM PRIVATE ${cuda_headers})
target_link_libraries(dtensor_cuda_emulator PRIVATE dtensor_core ${CMAKE_DL_LIBS})
target_compile_definitions(dtensor_cuda_emulator PRIVATE
  EMULATOR_COMPILER="${DTENSOR_EMULATOR_COMPILER}" EMULATOR_SOURCES="${CMAKE_CURRENT_SOURCE_DIR}/cuda/emulator"
  EMULATOR_CACHE="${emulator_dir}/cache")
dtensor_strict(dtensor_cuda_emulator)
foreach(name IN ITEMS cuda.so.1 nvrtc.so.${CUDAToolkit_VERSION_MAJOR} cublasLt.so.${CUDAToolkit_VERSION_MAJOR} nccl.so.2)
  add_custom_command(TARGET dtensor_cuda_emulator POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE_NAME:dtensor_cuda_emulator> ${emulator_dir}/lib${name})
endforeach()

file(GLOB sources CONFIGURE_DEPENDS cuda/*.cpp)
list(FILTER sources EXCLUDE REGEX "/ranks[.]cpp$")
add_executable(test_cuda ${sources})
target_include_directories(test_cuda PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(test_cuda SYSTEM PRIVATE ${cuda_headers})
target_link_libraries(test_cuda PRIVATE dtensor_test_main dtensor_contract dtensor_corpus dtensor::cuda dlpack::dlpack)
dtensor_test_code(test_cuda)
add_dependencies(test_cuda dtensor_cuda_emulator)

function(dtensor_cuda_test name environment)
  add_test(NAME cuda_${name} COMMAND ${ARGN})
  set_tests_properties(cuda_${name} PROPERTIES LABELS cuda ENVIRONMENT_MODIFICATION "${environment}"
    SKIP_RETURN_CODE ${skipped_exit_code} SKIP_REGULAR_EXPRESSION "holds no corpus file")
endfunction()

set(emulated LD_LIBRARY_PATH=path_list_prepend:${emulator_dir})
dtensor_cuda_test(missing CUDA_VISIBLE_DEVICES=set:-1 test_cuda [no-gpu])
dtensor_cuda_test(compiles "" test_cuda [nvrtc]~[long])
dtensor_cuda_test(compiles_corpus "" test_cuda [nvrtc][long])
dtensor_cuda_test(emulated ${emulated} test_cuda [kernels],[cuda])
dtensor_cuda_test(emulated_contract ${emulated} test_cuda [contract])
dtensor_cuda_test(emulated_failure ${emulated} test_cuda [breaks-gpu])
# These steps of the script are rehearsed with it.
set(rehearse ${PROJECT_SOURCE_DIR}/scripts/test-cuda --emulator --build ${PROJECT_BINARY_DIR})
dtensor_cuda_test(emulated_training "" ${rehearse} training)
dtensor_cuda_test(emulated_benchmarks "" ${rehearse} benchmarks)
if(TARGET dtensor::mpi)
  target_sources(test_cuda PRIVATE cuda/ranks.cpp)
  target_link_libraries(test_cuda PRIVATE dtensor::mpi)
  dtensor_cuda_test(emulated_ranks MPIEXEC=set:${MPIEXEC_EXECUTABLE} ${rehearse} ranks)
endif()
