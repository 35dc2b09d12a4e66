sluice_layer(base SOURCES log.cpp system.cpp thread_pool.cpp units.cpp PUBLIC deps::fmt Threads::Threads)
