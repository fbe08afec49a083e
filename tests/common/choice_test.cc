// The choice of layer, for settings that the jobs of tests/cases/choice.sh do not reach.
#include "opal/mca/common/openib/choice.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace openib {
namespace {

Selection with_btl(const char* btl) {
    Selection selection;
    selection.btl.text = btl;
    selection.installed_btls = {"openib", "self", "sm", "smcuda", "tcp", "usnic"};
    return selection;
}

TEST(Choice, LeavingOutTheOtherNetworksNamesOpenib) {
    EXPECT_EQ(choose(with_btl("^tcp,usnic")).layer, Choice::kMtl);
    EXPECT_TRUE(choose(with_btl("^tcp,usnic")).named());
    for (const char* btl : {"", "^tcp", "^"}) {
        EXPECT_EQ(choose(with_btl(btl)).layer, Choice::kByPriority) << btl;
        EXPECT_FALSE(choose(with_btl(btl)).named()) << btl;
    }
}

TEST(Choice, OnlyOb1CanUseSmcuda) {
    EXPECT_EQ(choose(with_btl("openib,self,smcuda")).describe(),
              "openib's BTL, because btl is \"openib,self,smcuda\", and the MTL cannot use smcuda");
}

TEST(Choice, TheStockComponentIsNotOurs) {
    Selection selection = with_btl("openib,self");
    std::erase(selection.installed_btls, "openib");
    EXPECT_EQ(choose(selection).layer, Choice::kNeither);
}

TEST(Choice, OnlyTheFirstPmlCounts) {
    Selection selection = with_btl("openib,self");
    selection.pml.text = "ucx,ob1";
    EXPECT_EQ(choose(selection).layer, Choice::kNeither);
    selection.pml.text = "ob1,cm";
    EXPECT_EQ(choose(selection).layer, Choice::kBtl);
}

TEST(Choice, AFileAndAListStayText) {
    Selection selection = with_btl("self,\033[2J");
    selection.btl.file = "/etc/\033x";
    EXPECT_EQ(choose(selection).reason.find('\033'), std::string::npos);
}

// A list whose meaning is known without parsing it.
struct RandomList {
    RandomList(std::mt19937& random, std::initializer_list<const char*> components) {
        const bool excludes = random() % 2 != 0;
        for (const char* component : components) {
            const bool listed = random() % 3 == 0;
            if (listed) text += (text.empty() ? "" : ",") + std::string(component);
            if (listed != excludes) allowed.emplace_back(component);
        }
        if (text.empty()) allowed.assign(components.begin(), components.end());
        if (excludes && !text.empty()) text.insert(0, "^");
    }
    bool allows(const char* component) const { return std::ranges::count(allowed, component) != 0; }

    std::string text;
    std::vector<std::string> allowed;
};

TEST(Choice, TheChosenLayerCanAlwaysBeLoaded) {
    std::mt19937 random(1);
    int mtls = 0;
    int btls = 0;
    for (int round = 0; round < 5000; ++round) {
        const RandomList pml(random, {"ob1", "cm", "ucx"});
        const RandomList mtl(random, {"openib", "psm2"});
        const RandomList btl(random, {"openib", "self", "sm", "tcp", "usnic"});
        Selection selection = with_btl(btl.text.c_str());
        selection.pml.text = pml.text;
        selection.mtl.text = mtl.text;
        selection.ulfm = random() % 4 == 0;
        const Choice choice = choose(selection);
        SCOPED_TRACE(pml.text + " / " + mtl.text + " / " + btl.text + ": " + choice.describe());
        EXPECT_FALSE(choice.reason.empty());
        if (choice.layer == Choice::kMtl) {
            ++mtls;
            EXPECT_TRUE(pml.allows("cm") && mtl.allows("openib") && choice.named());
            EXPECT_TRUE(!selection.ulfm || pml.text.starts_with("cm"));
        } else if (choice.layer == Choice::kBtl) {
            ++btls;
            EXPECT_TRUE(pml.allows("ob1") && btl.allows("openib"));
        }
    }
    EXPECT_GT(std::min(mtls, btls), 100);
}

}  // namespace
}  // namespace openib
