sluice_layer(base SOURCES digest.cpp log.cpp numa.cpp system.cpp thread_pool.cpp units.cpp PUBLIC deps::fmt Threads::Threads
  PRIVATE deps::sodium deps::xxhash)
