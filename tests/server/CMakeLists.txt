sluice_tests(server SOURCES http_test.cpp raw_client.cpp LINK scripted_model sluice_server)
