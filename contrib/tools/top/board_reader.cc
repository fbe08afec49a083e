#include "contrib/tools/top/board_reader.h"

#include <algorithm>
#include <stdexcept>
#include <unordered_set>

#include "btl_openib/base/text.h"
#include "btl_openib/status/board.h"

// NOLINTBEGIN(misc-no-recursion): entries nest, to a bounded depth
namespace openib::top {
namespace {

using status::Entry;
using status::Step;
using Addresses = std::vector<uint64_t>;

constexpr size_t kMostItems = size_t{1} << 20;
constexpr int64_t kMostWork = int64_t{1} << 23;
constexpr size_t kMostValues = size_t{1} << 20;
constexpr size_t kMostTextBytes = size_t{16} << 20;
constexpr int kDeepest = 8;

status::Steps parse_steps(const Json& list) {
    status::Steps steps;
    for (const Json& step : list) steps.push_back({step.at(0), step.at(1), step.at(2)});
    return steps;
}

status::Entries parse_entries(const Json& list, int depth) {
    if (depth > kDeepest) throw std::runtime_error("its tables nest too deeply");
    status::Entries entries;
    for (const Json& entry : list) {
        entries.push_back({entry.at("name"), entry.at("kind"), parse_steps(entry.at("steps")),
                           entry.at("size"), parse_steps(entry.at("minus")), entry.at("base"),
                           entry.at("labels"), parse_entries(entry.at("entries"), depth + 1),
                           entry.at("notable")});
    }
    return entries;
}

class BoardReader {
public:
    BoardReader(RemoteMemory& memory, size_t most_rows) : memory_(memory), most_rows_(most_rows) {}

    void read_row(const status::Entries& entries, uint64_t row, Json& into) {
        for (const Entry& entry : entries) {
            text_bytes_ += entry.name.size();
            if (++values_ > kMostValues || text_bytes_ > kMostTextBytes)
                throw std::runtime_error("it has too much to show; lower --rows");
            if (entry.kind == Entry::kTable) {
                read_table(entry, row, into);
            } else if (member(into, entry.name.c_str()).is_null()) {
                into[entry.name] = value_of(entry, row);
            }
        }
    }

private:
    uint64_t pointer_at(uint64_t address) {
        return memory_.number(address, sizeof(void*)).value_or(0);
    }

    void add_items(uint64_t first, uint64_t count, uint64_t stride, Addresses& to) {
        if (count > kMostItems) return;
        for (uint64_t item = 0; item < count && --work_ > 0; ++item)
            to.push_back(first + item * stride);
    }

    // A list that changes under us can lead in a circle.
    void add_linked(uint64_t head, uint64_t next, uint64_t end, Addresses& to) {
        std::unordered_set<uint64_t> seen;
        for (uint64_t item = pointer_at(head); item != 0 && item != end && --work_ > 0;
             item = pointer_at(item + next)) {
            if (seen.size() == kMostItems || !seen.insert(item).second) return;
            to.push_back(item);
        }
    }

    void take_step(const Step& step, uint64_t here, uint64_t row, Addresses& to) {
        const auto a = static_cast<uint64_t>(step.a);
        const auto b = static_cast<uint64_t>(step.b);
        switch (step.kind) {
            case Step::kAdd:
                return to.push_back(here + a);
            case Step::kLoad:
                if (const uint64_t target = pointer_at(here)) to.push_back(target);
                return;
            case Step::kList:
                return add_linked(here, a, here + b, to);
            case Step::kRows:
                return add_items(pointer_at(here), pointer_at(here + sizeof(void*)), a, to);
            case Step::kIf:
                if (memory_.number(here + a, b).value_or(0) != 0) to.push_back(here);
                return;
            case Step::kIndex: {
                const uint64_t index = memory_.number(row + b, 4).value_or(UINT32_MAX);
                if (index <= INT32_MAX) to.push_back(here + index * a);
                return;
            }
        }
    }

    Addresses follow(const status::Steps& steps, uint64_t row) {
        Addresses reached{row};
        for (const Step& step : steps) {
            Addresses further;
            for (const uint64_t here : reached) take_step(step, here, row, further);
            work_ -= std::ssize(reached) + 1;
            if (work_ <= 0) throw std::runtime_error("its tables are too long to read");
            reached = std::move(further);
        }
        return reached;
    }

    Json number_at(const Entry& entry, uint64_t address, uint64_t row) {
        auto value = memory_.number(address, entry.size);
        if (!value) return nullptr;
        if (!entry.minus.empty()) {
            const Addresses other = follow(entry.minus, row);
            if (other.empty()) return nullptr;
            *value -= memory_.number(other.front(), entry.size).value_or(*value);
        }
        const unsigned spare_bits = 64 - 8 * entry.size;
        const uint64_t at_top = (*value - entry.base) << spare_bits;
        if (entry.kind == Entry::kSigned) return static_cast<int64_t>(at_top) >> spare_bits;
        if (entry.kind == Entry::kFlag) return at_top != 0;
        const uint64_t number = at_top >> spare_bits;
        if (entry.kind != Entry::kLabel) return number;
        return number < entry.labels.size() ? counted(entry.labels[number]) : Json();
    }

    Json counted(const std::string& text) {
        text_bytes_ += text.size();
        return printable(text);
    }

    Json value_of(const Entry& entry, uint64_t row) {
        const Addresses found = follow(entry.steps, row);
        if (entry.kind == Entry::kCount) return found.size();
        if (found.empty()) return nullptr;
        if (entry.kind == Entry::kText) {
            const auto text = memory_.text(found.front(), entry.size);
            return text ? counted(*text) : Json();
        }
        if (entry.kind != Entry::kObject) return number_at(entry, found.front(), row);
        Json object = Json::object();
        read_row(entry.entries, found.front(), object);
        return object;
    }

    bool is_notable(const Entry& table, uint64_t row) {
        return std::ranges::any_of(table.entries, [&](const Entry& entry) {
            if (!entry.is_notable) return false;
            const Json value = value_of(entry, row);
            return value == true || (value.is_number() && value != 0);
        });
    }

    void read_table(const Entry& table, uint64_t row, Json& into) {
        Json kept = Json::array();
        std::array<size_t, 2> taken{};  // plain and notable
        size_t omitted = 0;
        for (const uint64_t item : follow(table.steps, row)) {
            if (taken.at(is_notable(table, item))++ < most_rows_) {
                read_row(table.entries, item, kept.emplace_back(Json::object()));
            } else {
                ++omitted;
            }
        }
        into[table.name] = std::move(kept);
        if (omitted != 0) into[table.name + "_omitted"] = omitted;
    }

    RemoteMemory& memory_;
    const size_t most_rows_;
    int64_t work_ = kMostWork;
    size_t values_ = 0;
    size_t text_bytes_ = 0;
};

}  // namespace

void read_board(const Json& board, RemoteMemory& memory, size_t most_rows, Json& into) {
    if (board.at("format") != status::kBoardFormat)
        throw std::runtime_error("it runs another release of openib; use that one's openib_top");
    BoardReader(memory, most_rows).read_row(parse_entries(board.at("entries"), 0), 0, into);
}

}  // namespace openib::top
// NOLINTEND(misc-no-recursion)
