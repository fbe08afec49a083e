/* Controls the software adapter from a test. Link with it, or find these with dlsym(RTLD_DEFAULT)
 * when it is preloaded. docs/softhca.md describes profiles, fault schedules and counters.
 *
 * Every call is thread safe and acts on the calling process alone. Those that return int give 0,
 * or an errno value after naming the cause on stderr.
 */
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct ibv_context;
union ibv_gid;

/* Replaces the devices that later calls of ibv_get_device_list see. NULL is the default profile.
 * Contexts that are already open keep their device. */
int softhca_load_profile(const char* text);

/* Contexts opened from now on join this fabric. NULL makes up a name that only this process and
 * the children that it forks afterwards share. */
void softhca_use_fabric(const char* name);

/* Runs requests late and places their bytes out of order. Seed 0 turns that off. */
void softhca_set_hostile(uint64_t seed);

/* Adds faults, written as in SOFTHCA_FAULTS: "lost_ack after=10; datagram_loss rate=0.2". */
int softhca_arm_faults(const char* schedule);
/* The same, for one context only. */
int softhca_arm_context_faults(struct ibv_context* context, const char* schedule);
void softhca_clear_faults(void);

/* In the calls below a NULL device means every device, and port 0 every port. They act on the
 * contexts that are open and on those opened later. */

enum softhca_link {
    SOFTHCA_LINK_UP,         /* raises IBV_EVENT_PORT_ACTIVE if the port was down */
    SOFTHCA_LINK_DOWN,       /* raises IBV_EVENT_PORT_ERR */
    SOFTHCA_LINK_DOWN_QUIET, /* ibv_query_port says down, but no event is raised */
    SOFTHCA_LINK_SILENT      /* looks active, and drops every packet in both directions */
};
int softhca_set_link(const char* device, int port, enum softhca_link link);
int softhca_set_context_link(struct ibv_context* context, int port, enum softhca_link link);

/* Each raises its change event. A zero GID leaves a hole. */
int softhca_set_lid(const char* device, int port, uint16_t lid);
int softhca_set_gid(const char* device, int port, int index, const union ibv_gid* gid);
int softhca_set_pkey(const char* device, int port, int index, uint16_t pkey);

/* Raises IBV_EVENT_DEVICE_FATAL on the open contexts, and fails all their queue pairs. */
int softhca_kill_device(const char* device);

/* Forces the connected RC queue pairs of one context, or with NULL of all, into the error state,
 * with IBV_EVENT_QP_FATAL. Returns how many there were. */
int softhca_fail_queue_pairs(struct ibv_context* context);

/* One counter: the process's total with a NULL device, otherwise that of the device or of its
 * port or ports. Gives -1 for an unknown name, or for a counter that no device has. */
int64_t softhca_counter(const char* name, const char* device, int port);

/* Only in the ConnectX model. Sleeps until the model's thread has fetched all that this process has
 * posted, and has written the completion entries of all that has finished or arrived. */
void softhca_settle(void);

#ifdef __cplusplus
}
#endif
