sluice_tests(base SOURCES base_test.cpp LINK sluice_base test_support)
