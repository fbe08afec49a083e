// Sending. The engine copies every message, so a send is complete unless the peer is far behind.
#include "opal/mca/btl/openib/module.h"

namespace openib::btl {
namespace {

constexpr int kCompletedAlready = 1;

struct Fragment : mca_btl_base_descriptor_t, Completion {
    mca_btl_base_segment_t segment;
    Peer* peer;
    Buffer* buffer;  // null once sent
};

Fragment* new_fragment(Peer& peer, size_t size, uint32_t flags) {
    if (size > kMaxMessageSize) return nullptr;
    auto* fragment = new Fragment;
    fragment->peer = &peer;
    fragment->buffer = engine->allocate(peer, size);
    fragment->segment.seg_addr.pval = payload_of(*fragment->buffer);
    fragment->segment.seg_len = size;
    fragment->des_segments = &fragment->segment;
    fragment->des_segment_count = 1;
    fragment->des_cbfunc = nullptr;
    fragment->des_flags = flags;
    fragment->order = MCA_BTL_NO_ORDER;
    return fragment;
}

size_t pack(opal_convertor_t* convertor, void* to, size_t size) {
    iovec piece{to, size};
    uint32_t pieces = 1;
    opal_convertor_pack(convertor, &piece, &pieces, &size);
    return size;
}

// Whether the processor may copy it in one piece. With no payload, the convertor may be
// uninitialised.
[[gnu::always_inline]] inline bool is_contiguous(const opal_convertor_t* convertor, size_t size) {
    constexpr uint32_t kPlain = CONVERTOR_HOMOGENEOUS | OPAL_DATATYPE_FLAG_NO_GAPS;
    if (size == 0) return false;
    if ((convertor->flags & (kPlain | kConvertorOnDevice)) == kPlain) [[likely]]
        return true;
    return !(convertor->flags & kConvertorOnDevice) && !opal_convertor_need_buffers(convertor);
}

[[gnu::always_inline]] inline void* start_of(const opal_convertor_t* convertor) {
    void* start = nullptr;
    opal_convertor_get_current_pointer(convertor, &start);
    return start;
}

// The callback may free a descriptor that is not ours.
void complete(Fragment* fragment, bool call_back, int status) {
    const bool ours = fragment->des_flags & MCA_BTL_DES_FLAGS_BTL_OWNERSHIP;
    if (call_back && fragment->des_cbfunc)
        fragment->des_cbfunc(&module, endpoint_of(fragment->peer), fragment, status);
    if (ours) delete fragment;
}

mca_btl_base_descriptor_t* allocate(mca_btl_base_module_t* /*module*/,
                                    mca_btl_base_endpoint_t* endpoint, uint8_t /*order*/,
                                    size_t size, uint32_t flags) noexcept {
    return new_fragment(peer_of(endpoint), size, flags);
}

int free_descriptor(mca_btl_base_module_t* /*module*/,
                    mca_btl_base_descriptor_t* descriptor) noexcept {
    auto* fragment = static_cast<Fragment*>(descriptor);
    if (fragment->buffer) engine->discard(fragment->buffer);
    delete fragment;
    return OPAL_SUCCESS;
}

mca_btl_base_descriptor_t* prepare_source(mca_btl_base_module_t* /*module*/,
                                          mca_btl_base_endpoint_t* endpoint,
                                          opal_convertor_t* convertor, uint8_t /*order*/,
                                          size_t reserve, size_t* size, uint32_t flags) noexcept {
    *size = std::min(*size, kMaxMessageSize - reserve);
    Fragment* fragment = new_fragment(peer_of(endpoint), reserve + *size, flags);
    if (*size != 0) *size = pack(convertor, payload_of(*fragment->buffer) + reserve, *size);
    fragment->segment.seg_len = reserve + *size;
    return fragment;
}

int send(mca_btl_base_module_t* /*module*/, mca_btl_base_endpoint_t* endpoint,
         mca_btl_base_descriptor_t* descriptor, mca_btl_base_tag_t tag) noexcept {
    auto* fragment = static_cast<Fragment*>(descriptor);
    fragment->run = [](Completion& departure) {
        complete(&static_cast<Fragment&>(departure), true,
                 departure.failed ? OPAL_ERR_UNREACH : OPAL_SUCCESS);
    };
    switch (engine->send(peer_of(endpoint), std::exchange(fragment->buffer, nullptr), tag,
                         fragment->segment.seg_len, fragment)) {
        case Engine::Sent::kDone:
            complete(fragment, fragment->des_flags & MCA_BTL_DES_SEND_ALWAYS_CALLBACK,
                     OPAL_SUCCESS);
            return kCompletedAlready;
        case Engine::Sent::kHeldBack:
            return OPAL_SUCCESS;
        case Engine::Sent::kLost:
            break;
    }
    if (!ulfm_enabled()) Runtime::abort_job();
    return OPAL_ERR_UNREACH;
}

[[gnu::noinline]] int send_by_buffer(mca_btl_base_module_t* /*module*/,
                                     mca_btl_base_endpoint_t* endpoint, opal_convertor_t* convertor,
                                     void* header, size_t header_size, size_t payload_size,
                                     uint8_t /*order*/, uint32_t flags, mca_btl_base_tag_t tag,
                                     mca_btl_base_descriptor_t** descriptor) noexcept {
    Peer& peer = peer_of(endpoint);
    const size_t size = header_size + payload_size;
    Buffer* buffer = size <= kMaxMessageSize ? engine->allocate_if_clear(peer, size) : nullptr;
    if (!buffer) {
        if (descriptor) *descriptor = new_fragment(peer, size, flags);
        return OPAL_ERR_OUT_OF_RESOURCE;
    }
    std::memcpy(payload_of(*buffer), header, header_size);
    if (is_contiguous(convertor, payload_size)) {
        copy_long(payload_of(*buffer) + header_size, start_of(convertor), payload_size);
    } else if (payload_size != 0) {
        pack(convertor, payload_of(*buffer) + header_size, payload_size);
    }
    engine->send(peer, buffer, tag, size, nullptr);
    return OPAL_SUCCESS;
}

int send_immediately(mca_btl_base_module_t* self, mca_btl_base_endpoint_t* endpoint,
                     opal_convertor_t* convertor, void* header, size_t header_size,
                     size_t payload_size, uint8_t order, uint32_t flags, mca_btl_base_tag_t tag,
                     mca_btl_base_descriptor_t** descriptor) noexcept {
    const bool contiguous = is_contiguous(convertor, payload_size);
    const void* payload = nullptr;
    if (contiguous) [[likely]]
        payload = start_of(convertor);
    const auto fill = [&](std::byte * message) __attribute__((always_inline)) {
        copy_short(message, header, header_size);
        copy_short(message + header_size, payload, payload_size);
    };
    if ((contiguous || payload_size == 0) &&
        engine->try_send(peer_of(endpoint), tag, header_size + payload_size, fill)) [[likely]]
        return OPAL_SUCCESS;
    return send_by_buffer(self, endpoint, convertor, header, header_size, payload_size, order,
                          flags, tag, descriptor);
}

}  // namespace

void add_send_functions() {
    module.btl_alloc = allocate;
    module.btl_free = free_descriptor;
    module.btl_prepare_src = prepare_source;
    module.btl_send = send;
    module.btl_sendi = send_immediately;
}

}  // namespace openib::btl
