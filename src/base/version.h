#pragma once

#define AMPC_VERSION "0.1.0"
