tests_unit_unit_tests_SOURCES += \
	tests/unit/exchange_table.cc \
	tests/unit/fabric_devices.cc \
	tests/unit/fabric_parsers.cc \
	tests/unit/fabric_paths.cc \
	tests/unit/fabric_soft_iwarp.cc \
	tests/unit/fabric_support.h
