sluice_tests(model SOURCES loading_test.cpp placement_test.cpp same_bits_test.cpp LINK sluice_model test_support)
