# The Cpu backend. What is under kernels/ is built once for each instruction set, and the rest once.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(known_isas baseline avx2 avx512)
else()
  set(known_isas baseline)
endif()
set(DTENSOR_CPU_ISAS "${known_isas}" CACHE STRING "The instruction sets for which the CPU kernels are built")
set(DTENSOR_KERNEL_OPTIMIZATION -O2 CACHE STRING "How the CPU kernels are optimised, whatever the build type")
set(flags_avx2 -mavx2 -mfma -mf16c)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512vl -mavx512bw -mavx512dq -mprefer-vector-width=512)

dtensor_sources(sources .)
dtensor_sources(kernel_sources kernels)
list(FILTER sources EXCLUDE REGEX "/cpu/(\\./)?kernels/")

add_library(dtensor ${sources})
target_include_directories(dtensor PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(dtensor PRIVATE -ffp-contract=off)
target_link_libraries(dtensor PUBLIC dtensor_compiled)
dtensor_library(dtensor dtensor)

# A user's own build of Eigen, with other flags, must not stand in for this one.
target_link_libraries(dtensor PRIVATE $<BUILD_INTERFACE:Eigen3::Eigen>)
set_source_files_properties(matrices/small.cpp PROPERTIES
  COMPILE_DEFINITIONS "Eigen=Eigen_small;EIGEN_NO_DEBUG" SKIP_UNITY_BUILD_INCLUSION ON)

dtensor_link_if_found(dtensor HWLOC hwloc.h hwloc "Place threads and memory by NUMA node, if hwloc is installed")

foreach(isa IN LISTS DTENSOR_CPU_ISAS)
  if(NOT isa IN_LIST known_isas)
    message(FATAL_ERROR "DTENSOR_CPU_ISAS has '${isa}', but this processor has only: ${known_isas}")
  endif()
  set(kernels dtensor_kernels_${isa})
  add_library(${kernels} OBJECT ${kernel_sources})
  set_target_properties(${kernels} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${kernels} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  # Renaming the library's namespace keeps the linker from mixing its builds.
  target_compile_definitions(${kernels} PRIVATE
    DTENSOR_ISA=${isa} pocketfft=pocketfft_${isa} NDEBUG)
  target_compile_options(${kernels} PRIVATE
    ${DTENSOR_KERNEL_OPTIMIZATION} -U_GLIBCXX_ASSERTIONS -ffp-contract=off -fno-math-errno ${flags_${isa}})
  target_link_libraries(${kernels} PRIVATE dtensor_core pocketfft::pocketfft)
  dtensor_strict(${kernels})
  target_sources(dtensor PRIVATE $<TARGET_OBJECTS:${kernels}>)
  string(TOUPPER ${isa} name)
  target_compile_definitions(dtensor PRIVATE DTENSOR_HAS_${name})
endforeach()
