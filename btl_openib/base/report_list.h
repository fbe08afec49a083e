#pragma once

#include "btl_openib/base/host.h"

namespace openib {

// A log that keeps its reports, for a caller that shows them in its own way.
class ReportList : public Log {
public:
    void report(std::string_view /*topic*/, std::string_view text) override {
        texts.emplace_back(text);
    }
    bool tracing() const override { return false; }
    void trace(std::string_view /*text*/) override {}

    std::vector<std::string> texts;
};

}  // namespace openib
