// Fortran bindings of MPI_LOOKUP_NAME, MPI_PUBLISH_NAME and MPI_UNPUBLISH_NAME.
//
// Open MPI's own lookup gives the C function a buffer as long as the caller's variable, and the C
// function fills MPI_MAX_PORT_NAME bytes of it. These call the PMPI functions, so that a profiler
// which wraps both languages sees each call once.
#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <span>
#include <string>
#include <string_view>

namespace {

// Compilers append each string's length as an int or a size_t; an int reads both correctly.
using HiddenLength = int;

std::string without_blanks(const char* text, HiddenLength length) {
    const std::string_view padded(text, std::max(length, 0));
    const size_t first = padded.find_first_not_of(' ');
    if (first == std::string_view::npos) return {};
    return std::string(padded.substr(first, padded.find_last_not_of(' ') + 1 - first));
}

bool errors_are_fatal(MPI_Comm comm) {
    MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
    PMPI_Comm_get_errhandler(comm, &handler);
    const bool fatal = handler == MPI_ERRORS_ARE_FATAL;
    PMPI_Errhandler_free(&handler);
    return fatal;
}

// Open MPI raises the name service's other errors on MPI_COMM_WORLD too.
int raise_truncation(size_t needed, size_t available) {
    if (errors_are_fatal(MPI_COMM_WORLD)) {
        const std::string message =
            "openib: MPI_LOOKUP_NAME: the port name has " + std::to_string(needed) +
            " characters, but the variable holds " + std::to_string(available) +
            ". Declare it as CHARACTER*(MPI_MAX_PORT_NAME).\n";
        std::fputs(message.c_str(), stderr);
    }
    PMPI_Comm_call_errhandler(MPI_COMM_WORLD, MPI_ERR_TRUNCATE);
    return MPI_ERR_TRUNCATE;
}

int look_up(const std::string& service, MPI_Info info, std::span<char> variable) {
    std::array<char, MPI_MAX_PORT_NAME + 1> found{};
    std::ranges::fill(variable, ' ');
    const int status = PMPI_Lookup_name(service.c_str(), info, found.data());
    if (status != MPI_SUCCESS) return status;
    const std::string_view port(found.data());
    if (port.size() > variable.size()) return raise_truncation(port.size(), variable.size());
    std::ranges::copy(port, variable.begin());
    return MPI_SUCCESS;
}

}  // namespace

extern "C" {

void openib_lookup_name(const char* service, const MPI_Fint* info, char* port, MPI_Fint* error,
                        HiddenLength service_length, HiddenLength port_length) noexcept {
    *error = look_up(without_blanks(service, service_length), PMPI_Info_f2c(*info),
                     std::span(port, std::max(port_length, 0)));
}

void openib_publish_name(const char* service, const MPI_Fint* info, const char* port,
                         MPI_Fint* error, HiddenLength service_length,
                         HiddenLength port_length) noexcept {
    *error = PMPI_Publish_name(without_blanks(service, service_length).c_str(),
                               PMPI_Info_f2c(*info), without_blanks(port, port_length).c_str());
}

void openib_unpublish_name(const char* service, const MPI_Fint* info, const char* port,
                           MPI_Fint* error, HiddenLength service_length,
                           HiddenLength port_length) noexcept {
    *error = PMPI_Unpublish_name(without_blanks(service, service_length).c_str(),
                                 PMPI_Info_f2c(*info), without_blanks(port, port_length).c_str());
}

#define WEAK_ALIAS(name, function) decltype(function) name __attribute__((weak, alias(#function)))

// Every way in which Fortran compilers spell an external name.
#define FOUR_SPELLINGS(upper, lower, function) \
    WEAK_ALIAS(upper, function);               \
    WEAK_ALIAS(lower, function);               \
    WEAK_ALIAS(lower##_, function);            \
    WEAK_ALIAS(lower##__, function)

FOUR_SPELLINGS(MPI_LOOKUP_NAME, mpi_lookup_name, openib_lookup_name);
FOUR_SPELLINGS(PMPI_LOOKUP_NAME, pmpi_lookup_name, openib_lookup_name);
FOUR_SPELLINGS(MPI_PUBLISH_NAME, mpi_publish_name, openib_publish_name);
FOUR_SPELLINGS(PMPI_PUBLISH_NAME, pmpi_publish_name, openib_publish_name);
FOUR_SPELLINGS(MPI_UNPUBLISH_NAME, mpi_unpublish_name, openib_unpublish_name);
FOUR_SPELLINGS(PMPI_UNPUBLISH_NAME, pmpi_unpublish_name, openib_unpublish_name);

}  // extern "C"
