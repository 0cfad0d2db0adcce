# Fails if the runtime needs anything but the few functions that every C compiler assumes.
cmake_minimum_required(VERSION 3.25)
execute_process(COMMAND "${NM}" --undefined-only --format=just-symbols "${LIBRARY}"
                OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n]+" symbols "${symbols}")
if(NOT "memmove" IN_LIST symbols)
  message(FATAL_ERROR "nm listed none of the expected symbols: ${symbols}")
endif()
list(FILTER symbols EXCLUDE REGEX
     "^(_ZNK?9jaxsplice|mem(cpy|move|set|cmp)$|_GLOBAL_OFFSET_TABLE_|__stack_chk_|__aarch64_|.*:$)")
if(symbols)
  message(FATAL_ERROR "the runtime needs ${symbols}")
endif()
