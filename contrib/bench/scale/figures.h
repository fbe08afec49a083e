// What the measurements of scale share. They are GoogleTest cases so that the unit tests' rig can
// check their traffic; a missed target is printed, and fails nothing.
#pragma once

#include <fmt/format.h>

#include <cstdio>

#include "tests/unit/engine_rig.h"

namespace openib::scale {

using namespace engine_test;

inline void print_figure(std::string_view what, std::string_view figure, std::string_view target,
                         bool met) {
    fmt::print("| {} | {} | {} | {} |\n", what, figure, target, met ? "met" : "missed");
    std::fflush(stdout);
}

inline Config default_config() {
    Config config;
    config.fabric.ignore_locality = true;
    return config;
}

// The adapter of the mlx5 profile, as far as its costs go.
inline Layout mlx5_cluster(unsigned nodes, unsigned nodes_per_host, unsigned command_us = 250) {
    return {.nodes = nodes,
            .device = fmt::format("transport = roce\nmax_inline = 828\nqueue_memory = mlx5\n"
                                  "max_qp = 256k\nadapter_qps = 130763\ncommand_us = {}",
                                  command_us),
            .port = "gid.0 = ipv4 v2",
            .config = default_config(),
            .nodes_per_host = nodes_per_host,
            .window_size = 4096};
}

}  // namespace openib::scale
