sluice_tests(checkpoint
  SOURCES binding_test.cpp config_test.cpp drafter_test.cpp folder_test.cpp hollow_checkpoint.cpp synthetic_test.cpp
  LINK sluice_checkpoint test_support)
