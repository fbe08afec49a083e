// For configure: the guard that the plug-in runs when it loads, on the installed libraries.
#include <cstdio>

#include "opal/mca/common/openib/guard.cc"  // NOLINT(bugprone-suspicious-include)

int main() {
    int started = 0;
    MPI_Initialized(&started);  // keeps the linker from dropping the library
    const auto mismatch = openib::find_mismatch();
    if (mismatch) std::printf("A test program %s.\n", mismatch->c_str());
    return mismatch ? 1 : 0;
}
