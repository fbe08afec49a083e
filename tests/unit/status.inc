tests_unit_unit_tests_SOURCES += \
	contrib/tools/top/board_reader.cc \
	contrib/tools/top/remote_memory.cc \
	tests/unit/status_board.cc
