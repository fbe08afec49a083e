#pragma once

#include <stdexcept>

namespace openib {

// A failure whose text is meant for the user: it names the cause and, where known, the remedy.
class Error : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

// A limit of this host was hit: locked memory, or the adapter's queue pairs or regions.
class LimitError : public Error {
public:
    using Error::Error;
};

}  // namespace openib
