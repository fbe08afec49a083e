#pragma once

#include "contrib/bench/perftest/results.h"

namespace openib::perftest {

// Prints figures as they arrive, under a heading for each quantity.
class FigureTable {
public:
    void print(const Figure& figure);

private:
    const Quantity* current_ = nullptr;
};

void print_setting(const Setting& setting);

// The heat map, then the slow links by name.
void print_fabric(const Setting& setting, const Fabric& fabric);

// On standard error, so that JSON stays clean.
void print_progress(const char* activity, size_t done, size_t total);

}  // namespace openib::perftest
