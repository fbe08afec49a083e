#include "contrib/tools/top/ranks.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <map>

#include "btl_openib/base/limits.h"
#include "btl_openib/base/peer_summary.h"
#include "btl_openib/base/text.h"
#include "btl_openib/status/board.h"
#include "contrib/tools/top/board_reader.h"
#include "contrib/tools/top/files.h"

namespace openib::top {
namespace {

constexpr off_t kLargestBoard = 1 << 20;
constexpr size_t kMostBoards = 16;

// The fields of /proc/PID/status.
std::map<std::string, std::string> process_status(pid_t process) {
    std::map<std::string, std::string> fields;
    std::ifstream file(fmt::format("/proc/{}/status", process));
    for (std::string line; std::getline(file, line);) {
        const size_t colon = line.find(":\t");
        if (colon != std::string::npos) fields[line.substr(0, colon)] = line.substr(colon + 2);
    }
    return fields;
}

pid_t leading_number(const std::string& text) {
    return static_cast<pid_t>(std::strtol(text.c_str(), nullptr, 10));
}

bool descends_from(pid_t process, const std::set<pid_t>& ancestors) {
    for (; process > 0; process = leading_number(process_status(process)["PPid"]))
        if (ancestors.contains(process)) return true;
    return false;
}

// The process can put anything behind the descriptor at any moment, so it is checked after it is
// pinned and before it is opened.
Json load_board(const std::filesystem::path& link, const std::string& expected) {
    const int pinned = open(link.c_str(), O_PATH | O_CLOEXEC);
    if (pinned < 0) return nullptr;
    const Descriptor guard(pinned, "open");
    const std::string path = fmt::format("/proc/self/fd/{}", pinned);
    std::error_code ignored;
    struct stat about {};
    if (std::filesystem::read_symlink(path, ignored) != expected || fstat(pinned, &about) != 0 ||
        !S_ISREG(about.st_mode) || about.st_size > kLargestBoard) {
        return nullptr;
    }
    std::string text(about.st_size, ' ');
    std::ifstream(path).read(text.data(), about.st_size);
    constexpr int kDeepestJson = 32;
    const auto shallow = [](int depth, Json::parse_event_t, Json&) { return depth < kDeepestJson; };
    return Json::parse(text, shallow, /*allow_exceptions=*/false);
}

std::vector<Json> boards_of(pid_t process) {
    const std::string expected = fmt::format("/memfd:{} (deleted)", status::kBoardName);
    std::vector<Json> boards;
    for (const auto& link : list_folder(fmt::format("/proc/{}/fd", process))) {
        std::error_code ignored;
        if (std::filesystem::read_symlink(link, ignored) != expected) continue;
        Json board = load_board(link, expected);
        if (board.is_object() && boards.size() < kMostBoards) boards.push_back(std::move(board));
    }
    return boards;
}

const char* state_name(const std::string& state) {
    if (state.starts_with('T') || state.starts_with('t')) return "stopped";
    return state.starts_with('R') ? "running" : "sleeping";
}

// Open MPI's sentinel has its lowest bit set, and the rank in its upper half.
void tidy_receives(Json& rank) {
    if (rows(rank, "posted").empty()) return;
    Json& posted = rank["posted"];
    for (Json& receive : posted) {
        if (!receive.is_object()) return;
        const auto sentinel = static_cast<uint64_t>(integer(receive, "sentinel"));
        receive.erase("sentinel");
        if (sentinel % 2 == 0) continue;
        receive["rank"] = sentinel >> 32;
        const int64_t job = integer(rank, "job");
        receive["job"] = (job & ~int64_t{0xffff}) | static_cast<int64_t>(sentinel >> 1 & 0x7fff);
    }
    std::sort(posted.begin(), posted.end(), [](const Json& one, const Json& other) {
        return integer(one, "order") < integer(other, "order");
    });
}

// The process lists its Open MPI's ranges of tags, the narrower first.
void name_collective(Json& row, const Json& collectives) {
    const int64_t tag = integer(row, "tag");
    for (const auto& [name, range] : collectives.items()) {
        if (tag > integer(range, "first") || tag < integer(range, "last")) continue;
        row["collective"] = name;
        if (row.contains("order") && member(range, "blocks") == true) row["blocking"] = true;
        return;
    }
}

// Marks the requests of the blocking call that the rank is in, as far as it is known.
void tidy_requests(Json& rank) {
    const Json collectives = member(rank, "collectives");
    for (const auto& [table, key, blocking] : {std::tuple{"posted", "order", "blocking_receive"},
                                               {"sends", "address", "blocking_send"},
                                               {"unexpected", "", ""}}) {
        if (rows(rank, table).empty()) continue;
        const Json marked = member(rank, blocking);
        for (Json& row : rank[table]) {
            if (!row.is_object()) break;
            if (!marked.is_null() && member(row, key) == marked) row["blocking"] = true;
            name_collective(row, collectives);
            row.erase("address");
        }
    }
    if (rank.contains("mpi_state")) rank["finalizing"] = string(rank, "mpi_state") == "finalizing";
    for (const char* key : {"collectives", "blocking_receive", "blocking_send", "mpi_state"})
        rank.erase(key);
}

int64_t cpu_nanoseconds(pid_t process) {
    clockid_t clock{};
    timespec used{};
    if (clock_getcpuclockid(process, &clock) != 0 || clock_gettime(clock, &used) != 0) return 0;
    return used.tv_sec * int64_t{1'000'000'000} + used.tv_nsec;
}

// A process knows ports by their places on the two cards.
void tidy_peer(Json& peer, const Json& own_ports) {
    const auto name_in = [](const Json& ports, int64_t index) {
        return index >= 0 && index < std::ssize(ports) ? member(ports[index], "name") : Json();
    };
    bool linked = false;
    Json links = Json::array();
    for (const Json& link : rows(peer, "links")) {
        const std::string state = string(link, "state");
        linked = linked || state == "ready" || state == "parking";
        links.push_back(
            {{"port", name_in(own_ports, integer(link, "port", -1))},
             {"remote_port", name_in(rows(peer, "ports"), integer(link, "remote_port", -1))},
             {"state", state},
             {"requests_in_flight", integer(link, "requests_in_flight")}});
    }
    peer["links"] = std::move(links);
    const PeerState state =
        peer_state(linked, integer(peer, "ring_in") + integer(peer, "ring_out") != 0,
                   member(peer, "on_datagrams") == true);
    peer["state"] = member(peer, "lost") == true ? "lost"
                    : string(peer, "phase") != "open"
                        ? "closed"
                        : kPeerStateNames.at(static_cast<size_t>(state));
    for (const char* key :
         {"ports", "ring_in", "ring_out", "on_datagrams", "lost", "phase", "link_count"})
        peer.erase(key);
}

void tidy_peers(Json& rank) {
    Json::array_t peers;
    for (Json peer : rows(rank, "peers")) {
        if (member(peer, "job") == member(rank, "job") &&
            member(peer, "rank") == member(rank, "rank"))
            continue;
        tidy_peer(peer, rows(rank, "ports"));
        peers.push_back(std::move(peer));
    }
    std::ranges::sort(peers, {}, [](const Json& peer) {
        return std::pair(integer(peer, "job"), integer(peer, "rank"));
    });
    rank["peers"] = std::move(peers);
}

// The fourth counter also has the bytes of any further ports.
void add_port_bytes(Json& rank) {
    for (size_t port = 0; port < std::min<size_t>(rows(rank, "ports").size(), kMaxRails); ++port) {
        const int64_t bytes =
            integer(member(rank, "counters"), fmt::format("rail{}_bytes", port).c_str());
        rank["ports"][port]["bytes"] = bytes;
    }
}

}  // namespace

Json read_rank(pid_t process, size_t most_rows) {
    std::vector<Json> boards = boards_of(process);
    if (boards.empty()) return nullptr;
    auto fields = process_status(process);
    const std::string& ids = fields["NSpid"];  // the last is the one that the process knows
    const pid_t own_id = ids.empty() ? process : leading_number(ids.substr(ids.rfind('\t') + 1));
    std::erase_if(boards, [&](const Json& board) { return integer(board, "pid") != own_id; });
    if (boards.empty()) return nullptr;

    Json rank = Json::object();
    RemoteMemory memory(process);
    try {
        for (const Json& board : boards) read_board(board, memory, most_rows, rank);
        tidy_receives(rank);
        tidy_requests(rank);
        tidy_peers(rank);
        add_port_bytes(rank);
    } catch (const std::exception& error) {
        rank = {{"error", printable(error.what())}};
    }
    if (memory.refused()) {
        rank = {{"error",
                 "the kernel does not let us read its memory; run openib_top as root, or see "
                 "kernel.yama.ptrace_scope"}};
    }
    rank["pid"] = process;
    rank["uid"] = std::strtoul(fields["Uid"].c_str(), nullptr, 10);
    rank["command"] = printable(fields["Name"]);
    rank["cpu_ns"] = cpu_nanoseconds(process);
    rank["state"] = state_name(fields["State"]);
    return rank;
}

Json read_ranks(const Selection& selection) {
    std::vector<Json> ranks;
    for (const auto& folder : list_folder("/proc")) {
        const pid_t process = leading_number(folder.filename());
        if (process <= 0) continue;
        if (!selection.ancestors.empty() && !descends_from(process, selection.ancestors)) continue;
        Json rank = read_rank(process, selection.most_rows);
        if (!rank.is_null()) ranks.push_back(std::move(rank));
    }
    std::ranges::sort(ranks, {}, [](const Json& rank) {
        return std::tuple(integer(rank, "job"), integer(rank, "rank"), integer(rank, "pid"));
    });
    return ranks;
}

}  // namespace openib::top
