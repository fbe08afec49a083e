#pragma once

#include <stdexcept>

namespace openib {

// A failure whose text is meant for the user: it names the cause and, where known, the remedy.
class Error : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

}  // namespace openib
