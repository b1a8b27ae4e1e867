#define KERNEL top_p_portable
#define LANES 4
#include "../kernel.h"
