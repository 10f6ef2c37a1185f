set(dtensor_package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/dtensor)

# Applies the project's own warnings to a target. They are private, so users never inherit them.
function(dtensor_strict target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wpedantic -Wshadow -Wnon-virtual-dtor -Woverloaded-virtual)
  # GCC 12 raises this one inside std::optional and std::shared_ptr, on values that are set.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  if(DTENSOR_WARNINGS_AS_ERRORS)
    target_compile_options(${target} PRIVATE -Werror)
  endif()
endfunction()

# As dtensor_strict, for code that leaves the work to the library.
function(dtensor_program target)
  dtensor_strict(${target})
  if(NOT DTENSOR_OPTIMIZE_PROGRAMS)
    target_compile_options(${target} PRIVATE -O0)
  endif()
endfunction()

# Sets `out` to the C++ sources in the given folders and below.
function(dtensor_sources out)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  set(${out} ${sources} PARENT_SCOPE)
endfunction()

# Offers a library to users as dtensor::<name>. Link its header-only dependencies inside $<BUILD_INTERFACE:...>.
# NEEDS takes arguments for find_package: an installed copy offers the library only where that package is found.
function(dtensor_library target name)
  cmake_parse_arguments(arg "" "" NEEDS ${ARGN})
  add_library(dtensor::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  get_target_property(type ${target} TYPE)
  if(NOT type STREQUAL INTERFACE_LIBRARY)
    dtensor_strict(${target})
    # Otherwise GCC inlines no exported function in position-independent code.
    target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-semantic-interposition>)
    set_target_properties(${target} PROPERTIES
      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} INSTALL_RPATH $ORIGIN)
  endif()
  if(DTENSOR_INSTALL AND arg_NEEDS)
    list(GET arg_NEEDS 0 package)
    list(JOIN arg_NEEDS " " find_arguments)
    set(loader ${PROJECT_BINARY_DIR}/package/components/${name}.cmake)
    configure_file(${PROJECT_SOURCE_DIR}/cmake/component.cmake.in ${loader} @ONLY)
    install(FILES ${loader} DESTINATION ${dtensor_package_dir}/components)
    install(TARGETS ${target} EXPORT dtensor_${name})
    install(EXPORT dtensor_${name} NAMESPACE dtensor:: FILE ${name}-targets.cmake DESTINATION ${dtensor_package_dir})
  elseif(DTENSOR_INSTALL)
    install(TARGETS ${target} EXPORT dtensor)
  endif()
endfunction()

# Links `library` if it is installed and the option DTENSOR_USE_<name> is on, and then defines DTENSOR_HAS_<name>.
function(dtensor_link_if_found target name header library purpose)
  option(DTENSOR_USE_${name} "${purpose}" ON)
  find_path(${name}_INCLUDE_DIR ${header})
  find_library(${name}_LIBRARY ${library})
  if(DTENSOR_USE_${name} AND ${name}_INCLUDE_DIR AND ${name}_LIBRARY)
    target_compile_definitions(${target} PRIVATE DTENSOR_HAS_${name})
    target_include_directories(${target} SYSTEM PRIVATE ${${name}_INCLUDE_DIR})
    target_link_libraries(${target} PRIVATE ${${name}_LIBRARY})
  endif()
endfunction()

# Installs a program so that it finds the shared libraries wherever the prefix is moved.
function(dtensor_install_program target)
  if(DTENSOR_INSTALL)
    file(RELATIVE_PATH to_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
    set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN/${to_libraries})
    install(TARGETS ${target})
  endif()
endfunction()
