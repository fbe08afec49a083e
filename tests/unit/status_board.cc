// What classes declare, read back as openib_top reads it.
#include <gtest/gtest.h>
#include <unistd.h>

#include <boost/intrusive/list.hpp>
#include <filesystem>
#include <fstream>

#include "btl_openib/status/board.h"
#include "contrib/tools/top/board_reader.h"

namespace openib::status {
namespace {

// Runs `change` after the board has been posted.
top::Json read_after(const Entries& entries, const std::function<void()>& change) {
    const Board board(entries);
    change();
    top::Json shown = top::Json::object();
    for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd")) {
        std::error_code ignored;
        if (read_symlink(file, ignored).string().find(kBoardName) == std::string::npos) continue;
        top::RemoteMemory memory(getpid());
        top::read_board(top::Json::parse(std::ifstream(file.path())), memory, 1000, shown);
    }
    return shown;
}

struct Padding {
    int64_t unused = 0;
};

namespace intrusive = boost::intrusive;

struct Wagon : Padding, intrusive::list_base_hook<intrusive::link_mode<intrusive::auto_unlink>> {
    explicit Wagon(int load) : load(load) {}
    static Entries status() { return {number("load", kRow<Wagon> / &Wagon::load)}; }

    int load;
    intrusive::list_member_hook<> coupling;
};

TEST(StatusBoard, ListsAreReadInOrderWhateverTheirHooks) {
    using Coupling = intrusive::member_hook<Wagon, decltype(Wagon::coupling), &Wagon::coupling>;
    Wagon first(1), second(-2);
    intrusive::list<Wagon, intrusive::constant_time_size<false>> by_base, empty;
    intrusive::list<Wagon, Coupling> by_member;
    const auto shown =
        read_after({table("base", each(place_of(by_base))), count("none", each(place_of(empty))),
                    table("member", each(place_of(by_member)))},
                   [&] {
                       Wagon destroyed(3);
                       for (Wagon* wagon : {&first, &destroyed, &second}) by_base.push_back(*wagon);
                       for (Wagon* wagon : {&second, &first}) by_member.push_back(*wagon);
                   });
    EXPECT_EQ(shown.dump(), R"({"base":[{"load":1},{"load":-2}],"none":0,)"
                            R"("member":[{"load":-2},{"load":1}]})");
}

TEST(StatusBoard, RowsAreFoundAfterTheyHaveMoved) {
    Rows<std::unique_ptr<Wagon>> rows;
    rows.push_back(std::make_unique<Wagon>(0));
    const auto shown = read_after({table("rows", *each(place_of(rows)))}, [&] {
        for (int load = 1; load < 100; ++load) rows.push_back(std::make_unique<Wagon>(load));
        rows.edit([](auto& all) { all.erase(all.begin(), all.begin() + 98); });
    });
    EXPECT_EQ(shown.dump(), R"({"rows":[{"load":98},{"load":99}]})");
}

class Meter {
public:
    static Entries status() {
        return {difference("used", kRow<Meter> / &Meter::now_, kRow<Meter> / &Meter::before_),
                text("name", kRow<Meter> / &Meter::name_)};
    }

private:
    Text<6> name_{"too long"};
    uint8_t before_ = 250;
    uint8_t now_ = 4;
};

TEST(StatusBoard, APartAddsItsKeysAndTheyAreNullWhileItIsAbsent) {
    std::unique_ptr<Meter> meter;
    const Entries entries = entries_of(*place_of(meter));
    EXPECT_EQ(read_after(entries, [] {}).dump(), R"({"used":null,"name":null})");
    EXPECT_EQ(read_after(entries, [&] { meter = std::make_unique<Meter>(); }).dump(),
              R"({"used":10,"name":"too l"})");
}

}  // namespace
}  // namespace openib::status
