tests_unit_unit_tests_SOURCES += \
    tests/unit/signals.cc \
    tests/unit/window_footprint.cc \
    tests/unit/window_leases.cc \
    tests/unit/window_locking.cc \
    tests/unit/window_protocol.cc \
    tests/unit/window_rig.h \
    tests/unit/window_short.cc
