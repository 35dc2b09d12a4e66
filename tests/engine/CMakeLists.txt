sluice_tests(engine SOURCES engine_test.cpp media_test.cpp
  prefix_cache_test.cpp scheduler_test.cpp watchdog_test.cpp steering_test.cpp LINK sluice_engine test_support)
