sluice_tests(memory SOURCES disk_store_test.cpp memory_test.cpp plan_test.cpp LINK sluice_memory test_support)
