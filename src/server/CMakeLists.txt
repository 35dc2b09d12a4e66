sluice_layer(server
  SOURCES api_keys.cpp body_budget.cpp connection.cpp cors.cpp exchange.cpp gzip.cpp http_server.cpp router.cpp
  USES base text api
  PRIVATE deps::boost deps::zlib)
