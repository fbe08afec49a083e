#pragma once

namespace openib::sim {

// From now on, operator new hands out the same addresses in every run. The engine orders some
// tables by address, so a replay would otherwise depend on what the program had done before.
// Once for each process. Under AddressSanitizer it does nothing.
void use_fresh_heap();

}  // namespace openib::sim
