// Boost.Intrusive lists whose items can leave by themselves. Boost's own auto_unlink hooks need
// constructors and destructors to run, and the memory of a receive gets neither.
#pragma once

#include <boost/intrusive/list.hpp>

namespace openib::match {

// An item that is in several lists at once has a hook for each, with different tags.
template <class Tag = void>
struct Hook
    : boost::intrusive::list_base_hook<boost::intrusive::tag<Tag>,
                                       boost::intrusive::link_mode<boost::intrusive::normal_link>> {
    using Nodes = typename Hook::hooktags::node_traits;

    Hook() { mark_unlinked(); }
    bool linked() const { return Nodes::get_next(this) != nullptr; }
    void mark_unlinked() { Nodes::set_next(this, nullptr); }
    void unlink() {
        boost::intrusive::circular_list_algorithms<Nodes>::unlink(this);
        mark_unlinked();
    }
};

template <class Item, class Tag = void>
using List = boost::intrusive::list<Item, boost::intrusive::base_hook<Hook<Tag>>,
                                    boost::intrusive::constant_time_size<false>>;

}  // namespace openib::match
