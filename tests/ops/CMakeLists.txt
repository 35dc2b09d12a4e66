sluice_tests(ops
  SOURCES
    call.cpp checks.cpp cache_problems.cpp row_problems.cpp weight_problems.cpp
    cache_test.cpp expert_bits_test.cpp invariance_test.cpp rows_test.cpp sample_test.cpp weights_test.cpp
  LINK sluice_ops deps::fmt)
