sluice_tests(memory SOURCES memory_test.cpp plan_test.cpp LINK sluice_memory test_support)
