# Fails if a build of the kernels defines a symbol that another build, or ordinary code, could define too.
# Takes NM, ISA and OBJECTS.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECTS} OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [A-Za-z] _+Z[^\n]+" symbols "${listing}")
if(NOT symbols)
  message(FATAL_ERROR "nm lists no C++ symbols in ${OBJECTS}")
endif()
# The descriptions of types, which UndefinedBehaviorSanitizer adds, hold no instructions.
list(FILTER symbols EXCLUDE REGEX "${ISA}| _+ZT[IS]")
if(symbols)
  list(JOIN symbols "\n" lines)
  message(FATAL_ERROR "The ${ISA} kernels share these symbols. Inline them, or move their callers out of kernels/.\n${lines}")
endif()
