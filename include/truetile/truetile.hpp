#pragma once

#include "truetile/attention.hpp"
#include "truetile/block_scaled.hpp"
#include "truetile/errors.hpp"
#include "truetile/execution.hpp"
#include "truetile/kvcache.hpp"
#include "truetile/merge.hpp"
#include "truetile/mla.hpp"
#include "truetile/paged.hpp"
#include "truetile/plan.hpp"
#include "truetile/scaled_mm.hpp"
#include "truetile/system.hpp"
#include "truetile/tensor.hpp"
