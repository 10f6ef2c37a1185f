dtensor_test(llm FOLDER . EXTERNAL LONG dtensor::llm dtensor_llama_step nlohmann_json::nlohmann_json)
target_compile_definitions(test_llm PRIVATE DTENSOR_LLM_REFERENCE="${CMAKE_CURRENT_SOURCE_DIR}/reference.json")

function(dtensor_llm_command_test name)
  add_test(NAME llm_${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/commands ${name} $<TARGET_FILE_DIR:dtensor-llm>)
  set_tests_properties(llm_${name} PROPERTIES SKIP_RETURN_CODE ${skipped_exit_code} TIMEOUT 300 ${ARGN})
endfunction()

dtensor_llm_command_test(threads)
dtensor_llm_command_test(download)
dtensor_llm_command_test(finetune LABELS long RUN_SERIAL ON)
if(TARGET dtensor::mpi)
  dtensor_llm_command_test(ranks LABELS mpi RUN_SERIAL ON ENVIRONMENT MPIEXEC=${MPIEXEC_EXECUTABLE})
endif()
