sluice_layer(net SOURCES address.cpp http_client.cpp USES base PRIVATE deps::curl)
