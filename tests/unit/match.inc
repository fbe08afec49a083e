tests_unit_unit_tests_SOURCES += \
	tests/unit/match_background.cc \
	tests/unit/match_budget.cc \
	tests/unit/match_depth.cc \
	tests/unit/match_order.cc \
	tests/unit/match_protocol.cc \
	tests/unit/match_pull.cc \
	tests/unit/match_ranks.h \
	tests/unit/match_self.cc \
	tests/unit/match_support.h
