#pragma once

#include "btl_openib/path/transfer.h"

namespace openib {

// A piece that goes as a transfer of its own, so that it can have another region or key.
struct Part : Transfer {
    explicit Part(const Piece& of_whole) : piece(of_whole) {
        op = piece.transfer->op;
        local = piece.local();
        region = piece.transfer->region;
        size = piece.size;
        remote_address = piece.transfer->remote_address + piece.offset;
        key = piece.transfer->key;
    }

    const Piece piece;
};

}  // namespace openib
