#include "btl_openib/link/failure.h"

#include <system_error>

#include "btl_openib/base/error.h"

namespace openib {

std::optional<Failure> failure_of(const std::function<void()>& call) {
    try {
        call();
        return std::nullopt;
    } catch (const LimitError& error) {
        return Failure{Cause::kLimit, error.what()};
    } catch (const std::system_error& error) {
        return Failure{error.code().value() == EACCES ? Cause::kForbidden : Cause::kBroken,
                       error.what()};
    } catch (const std::runtime_error& error) {
        return Failure{Cause::kBroken, error.what()};
    }
}

}  // namespace openib
