libengine_la_SOURCES += \
	btl_openib/health/event.cc \
	btl_openib/health/event.h \
	btl_openib/health/journal.cc \
	btl_openib/health/journal.h \
	btl_openib/health/journal_config.h \
	btl_openib/health/tally.cc \
	btl_openib/health/tally.h
