# shellcheck shell=bash
# The lint that guards the walls between the engine's folders.

# rooms_breach FILE LINE REGEX: with that line added to a copy of the engine, the lint fails so.
rooms_breach() {
    cp -r "$SRC/btl_openib" .
    expect_silent "$SRC/contrib/lib/check_rooms.py" .
    echo "$2" >>"btl_openib/$1"
    capture "$SRC/contrib/lib/check_rooms.py" .
    ((STATUS != 0)) || fail "the breach was missed"
    expect_count 1 "$3"
}
test_case quick rooms/include rooms_breach peers/closer.cc '#include "btl_openib/path/sender.h"' \
    'closer.cc includes btl_openib/path/sender.h'
test_case quick rooms/internals rooms_breach window/window.cc 'void f(Sender&);' 'names Sender'
test_case quick rooms/cycle rooms_breach peers/trouble.cc '#include "btl_openib/peers/closer.h"' \
    'an include cycle: .*peers/trouble'
