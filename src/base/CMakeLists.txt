sluice_layer(base SOURCES digest.cpp log.cpp system.cpp thread_pool.cpp units.cpp PUBLIC deps::fmt Threads::Threads
  PRIVATE deps::sodium deps::xxhash)
