tests_unit_unit_tests_SOURCES += tests/unit/window_footprint.cc tests/unit/window_protocol.cc
