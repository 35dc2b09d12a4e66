sluice_layer(memory SOURCES kv_cache.cpp plan.cpp USES base device ops)
