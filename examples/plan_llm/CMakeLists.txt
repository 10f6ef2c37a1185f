add_library(dtensor_llama_step STATIC llama_step.cpp)
target_link_libraries(dtensor_llama_step PUBLIC dtensor_examples dtensor::llm)
dtensor_strict(dtensor_llama_step)

add_executable(plan_llm main.cpp)
target_link_libraries(plan_llm PRIVATE dtensor_llama_step)
dtensor_program(plan_llm)
