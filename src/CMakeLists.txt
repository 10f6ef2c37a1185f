add_library(dtensor_core INTERFACE)
add_library(dtensor::core ALIAS dtensor_core)
target_include_directories(dtensor_core INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(dtensor_core INTERFACE cxx_std_20)
target_link_libraries(dtensor_core INTERFACE fmt::fmt Threads::Threads)

# The definitions of dtensor::core, compiled once.
dtensor_sources(sources core)
add_library(dtensor_compiled ${sources})
target_compile_definitions(dtensor_compiled PUBLIC DTENSOR_COMPILED)
target_link_libraries(dtensor_compiled PUBLIC dtensor_core)
dtensor_strict(dtensor_compiled)

add_subdirectory(cpu)
