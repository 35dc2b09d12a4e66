sluice_tests(media SOURCES fetch_rule_test.cpp media_test.cpp LINK sluice_media deps::sodium)
