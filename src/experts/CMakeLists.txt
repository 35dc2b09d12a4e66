sluice_layer(experts SOURCES expert_store.cpp USES base device ops)
