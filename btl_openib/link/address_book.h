// The address handles of one datagram port. Some adapters have few, which all ranks of the host
// share, so the port keeps to its share and gives up the handle that it has not used for longest.
// Used under the data lock.
#pragma once

#include <deque>
#include <map>

#include "btl_openib/base/queue.h"
#include "btl_openib/fabric/paths.h"
#include "btl_openib/link/adapter.h"

namespace openib {

class DatagramPort;

struct AddressEntry {
    AddressHandle handle;
    const void* vector = nullptr;  // as in DatagramTarget
    uint32_t last_send = 0;        // the adapter may read the handle until that has completed
    uint32_t some_qpn = 0;         // of a process that is there
};

// A remote port, which all processes of its host share. It lasts as long as the DatagramPort.
class Destination {
public:
    Destination(DatagramPort& port, const Path& path) : port(port), path(path) {}
    Destination(const Destination&) = delete;
    Destination& operator=(const Destination&) = delete;
    ~Destination() { drop_waiting(); }

    DatagramPort& port;
    const Path path;

private:
    friend class AddressBook;
    friend class DatagramPort;

    void drop_waiting();

    AddressEntry address_;
    bool resolving_ = false;
    uint8_t failures_ = 0;
    Time failed_at_{};
    uint32_t waiting_count_ = 0;
    Queue<Buffer> waiting_;  // for the handle, or for a slot
};

// The send queue whose requests name the handles.
class HandleUser {
public:
    virtual const Port& port() const = 0;
    virtual bool running() const = 0;
    virtual uint32_t sends_since(uint32_t send) const = 0;
    virtual bool is_outstanding(uint32_t send) const = 0;
    // Makes sure that a completion will show when the address's last send is done.
    virtual void hasten_completion(AddressEntry& address) = 0;
    virtual void on_resolved(Destination& destination) = 0;

protected:
    ~HandleUser() = default;
};

class AddressBook {
public:
    AddressBook(Domain& domain, Adapter& adapter, HandleUser& owner, Log& log);

    Destination& destination(DatagramPort& port, const Path& path);
    // Sees to a handle for it, unless that is under way or has just failed.
    void resolve(Destination& destination);
    // Call serve() when a send has completed, unless it is at_rest().
    bool at_rest() const { return wanting_.empty() && retired_.empty(); }
    void serve();
    bool has_waiting() const { return !wanting_.empty(); }
    // The handles may hold old table slots. What waits for one is dropped.
    void forget_all();
    void shut_down() { shut_down_ = true; }

private:
    bool has_room() const;
    bool retire_least_used();
    void retire(Destination& destination);
    void create(Destination& destination, AddressHandle replaced);
    void on_created(Destination& destination, AddressEntry& address, int code);
    void destroy(AddressHandle handle);

    Domain& domain_;
    Adapter& adapter_;
    HandleUser& owner_;
    Log& log_;
    const uint32_t share_;
    uint32_t count_ = 0;  // with those that are retired, or being made or destroyed
    uint32_t epoch_ = 0;
    Time refused_at_{};
    std::atomic<bool> shut_down_{false};
    std::map<Path, Destination> destinations_;
    std::vector<Destination*> holders_;
    std::deque<Destination*> wanting_;
    std::deque<AddressEntry> retired_;
};

}  // namespace openib
