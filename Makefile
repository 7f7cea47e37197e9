# `make run` is the tour, `make test` the tests, `make` the program. `make help` lists the rest.
MAKEFLAGS += --no-builtin-rules --no-print-directory
ifeq ($(MAKELEVEL)$(filter -j%,$(MAKEFLAGS)),0)
MAKEFLAGS += -j$(shell getconf _NPROCESSORS_ONLN)
endif

BUILD ?= build/release
CFLAGS ?= -O3 -g

# No flag here may let the compiler change a result: subnormals and NaNs are what the program measures.
PROJECT_CFLAGS := -std=c11 -D_GNU_SOURCE -D_DARWIN_C_SOURCE -I. -pthread -ffp-contract=off -fno-math-errno \
                  -Wall -Wextra -Wshadow -Wstrict-prototypes -Wno-psabi
LDLIBS += -lcjson -lcrypto -lm

# kernels/cpu/vector/ is compiled once per instruction set. All else is baseline code, which picks one at run time.
MACHINE := $(shell $(CC) -dumpmachine 2>/dev/null)
ISAS := portable $(if $(filter x86_64%,$(MACHINE)),avx2 avx512) $(if $(filter aarch64% arm64%,$(MACHINE)),neon)
ISA_FLAGS_avx2 := -mavx2 -mfma -mf16c
ISA_FLAGS_avx512 := $(ISA_FLAGS_avx2) -mavx512f -mavx512bw -mavx512dq -mavx512vl

VECTOR_SOURCES := $(wildcard kernels/cpu/vector/*.c)
vector_objects = $(VECTOR_SOURCES:kernels/cpu/vector/%.c=$(BUILD)/$(1)/%.o)
KERNEL_OBJECTS := $(patsubst %.c,$(BUILD)/%.o,$(wildcard kernels/cpu/*.c)) \
                  $(foreach isa,$(ISAS),$(call vector_objects,$(isa)))
HOST_OBJECTS := $(patsubst %.c,$(BUILD)/%.o,$(wildcard src/*.c src/commands/*.c))
COMPILE = $(CC) $(PROJECT_CFLAGS) $(CPPFLAGS) $(CFLAGS) -MMD -MP -c

train_gpt: $(BUILD)/train_gpt
	@cp -f $< $@

$(BUILD)/train_gpt: $(BUILD)/train_gpt.o $(HOST_OBJECTS) $(KERNEL_OBJECTS)
	@$(CC) $(CFLAGS) $(LDFLAGS) -pthread $^ $(LDLIBS) -o $@

$(BUILD)/%.o: %.c
	@mkdir -p $(@D)
	@$(COMPILE) $< -o $@

define VECTOR_RULE
$(BUILD)/$(1)/%.o: kernels/cpu/vector/%.c
	@mkdir -p $$(@D)
	@$$(COMPILE) -DISA=$(1) -DISA_$(1) $(ISA_FLAGS_$(1)) $$< -o $$@
endef
$(foreach isa,$(ISAS) lanes16,$(eval $(call VECTOR_RULE,$(isa))))

-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
