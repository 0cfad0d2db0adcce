add_executable(
  jaxsplice_tests
  batch_test.cc
  channel_test.cc
  control_test.cc
  device_array_test.cc
  half_test.cc
  host_test.cc
  kernel_test.cc
  landing_test.cc
  module_test.cc
  routine_test.cc
  support.cc
  thunk_test.cc
  tile_test.cc)
target_link_libraries(jaxsplice_tests PRIVATE jaxsplice_host GTest::gtest_main)
set_target_properties(jaxsplice_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 6)
target_compile_definitions(jaxsplice_tests PRIVATE GOLDEN_DIR="${PROJECT_SOURCE_DIR}/tests/golden")
gtest_discover_tests(jaxsplice_tests DISCOVERY_MODE PRE_TEST)

if(NOT JAXSPLICE_SANITIZERS)
  add_test(NAME Runtime.IsFreestanding
           COMMAND "${CMAKE_COMMAND}" "-DNM=${CMAKE_NM}" "-DLIBRARY=$<TARGET_FILE:jaxsplice_runtime>"
                   -P "${CMAKE_CURRENT_SOURCE_DIR}/freestanding.cmake")
endif()
