#include "opal/mca/common/openib/patches/ob1_priority.h"

#include "opal/mca/common/openib/compat.h"

namespace openib::patches {

// The variable is read-only, so mca_base_var_set_value would refuse.
void set_ob1_priority(int priority) {
    const mca_base_var_t* variable = find_variable("pml_ob1_priority");
    if (variable && variable->mbv_type == MCA_BASE_VAR_TYPE_INT)
        value_of<int>(*variable) = priority;
}

}  // namespace openib::patches
