#include "opal/mca/common/openib/choice.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "btl_openib/base/text.h"

namespace openib {
namespace {

class ParsedList {
public:
    ParsedList(const char* framework, const ComponentList& list) {
        std::string_view text = list.text;
        const size_t carets = std::min(text.find_first_not_of('^'), text.size());
        names_ = split_list(text.substr(carets));
        includes_ = carets == 0 && !names_.empty();
        setting_ = fmt::format("{} is {}", framework, text.empty() ? "unset" : quote(text));
        if (!list.file.empty()) setting_ += " in " + printable(list.file);
    }

    bool names_any() const { return includes_; }
    bool names(std::string_view component) const { return includes_ && allows(component); }
    bool allows(std::string_view component) const {
        return (std::ranges::find(names_, component) != names_.end()) == includes_;
    }
    const std::string& first() const { return names_.front(); }
    const std::string& setting() const { return setting_; }

private:
    std::vector<std::string> names_;
    bool includes_;
    std::string setting_;
};

bool is_another_network(std::string_view btl) {
    constexpr std::array<std::string_view, 5> kNotOne = {"openib", "self", "sm", "smcuda", "vader"};
    return std::ranges::find(kNotOne, btl) == kNotOne.end();
}

class Chooser {
public:
    explicit Chooser(const Selection& selection)
        : selection_(selection),
          pml_("pml", selection.pml),
          mtl_("mtl", selection.mtl),
          btl_("btl", selection.btl) {
        for (const std::string& name : selection.installed_btls) {
            if (other_network_.empty() && is_another_network(name) && btl_.allows(name))
                other_network_ = name;
        }
    }

    Choice choice() const {
        if (std::ranges::count(selection_.installed_btls, "openib") == 0)
            return {.reason = "Open MPI does not find openib's components"};
        return pml_.names_any() ? under_named_pml() : under_any_pml();
    }

private:
    bool btl_named() const {
        return btl_.names("openib") || (btl_.allows("openib") && other_network_.empty());
    }
    Choice made(Choice::Layer layer, std::string reason) const {
        return {layer, btl_named(), mtl_.names("openib"), std::move(reason)};
    }

    // Open MPI considers only the first name.
    Choice under_named_pml() const {
        if (pml_.first() == "ob1") {
            if (btl_.allows("openib")) return made(Choice::kBtl, pml_.setting());
            return made(Choice::kNeither, pml_.setting() + " and " + btl_.setting());
        }
        if (pml_.first() != "cm") return made(Choice::kNeither, pml_.setting());
        if (!mtl_.allows("openib")) return made(Choice::kNeither, mtl_.setting());
        return made(btl_named() || mtl_.names("openib") ? Choice::kMtl : Choice::kByPriority,
                    pml_.setting());
    }

    Choice under_any_pml() const {
        const std::string obstacle = obstacle_to_mtl();
        if (obstacle.empty() && mtl_.names("openib")) return made(Choice::kMtl, mtl_.setting());
        if (obstacle.empty() && selection_.mtl_outranks_ob1)
            return made(Choice::kMtl, "mtl_openib_priority is above 20");
        if (!btl_named()) {
            return made(
                btl_.allows("openib") ? Choice::kByPriority : Choice::kNeither,
                mtl_.names("openib") ? obstacle + " and " + btl_.setting() : btl_.setting());
        }
        if (mtl_.names_any() && !mtl_.names("openib"))
            return made(Choice::kByPriority, mtl_.setting());
        if (!pml_.allows("ob1"))
            return obstacle.empty() ? made(Choice::kMtl, pml_.setting())
                                    : made(Choice::kNeither, pml_.setting() + " and " + obstacle);
        if (!obstacle.empty()) return made(Choice::kBtl, obstacle);
        // Only pml/ob1 can fall back on another BTL, or use smcuda.
        if (!other_network_.empty() || btl_.names("smcuda")) {
            return made(Choice::kBtl,
                        fmt::format("{}, and the MTL cannot use {}", btl_.setting(),
                                    other_network_.empty() ? "smcuda" : other_network_));
        }
        return made(Choice::kMtl, btl_.setting() + ", which selects no other network");
    }

    std::string obstacle_to_mtl() const {
        if (selection_.ulfm) return "fault tolerance (ULFM) needs pml/ob1";
        if (!pml_.allows("cm")) return pml_.setting();
        if (selection_.mtl_stands_aside && pml_.allows("ob1")) return "mtl_openib_priority is 0";
        return mtl_.allows("openib") ? "" : mtl_.setting();
    }

    const Selection& selection_;
    ParsedList pml_;
    ParsedList mtl_;
    ParsedList btl_;
    std::string other_network_;  // the first that btl_ allows
};

}  // namespace

std::string Choice::describe() const {
    constexpr std::array kLayers = {"openib's MTL", "openib's BTL", "another transport than openib",
                                    "whichever transport Open MPI ranks first"};
    return fmt::format("{}, because {}", kLayers.at(layer), reason);
}

Choice choose(const Selection& selection) { return Chooser(selection).choice(); }

}  // namespace openib
