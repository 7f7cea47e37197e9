# The program, its plot scripts and its configs, outside the checkout.
.PHONY: install dist

VERSION := $(shell sed -n 's/.*AMPC_VERSION "\(.*\)"/\1/p' src/base/version.h)
DIST_NAME := amp.c-$(VERSION)-$(MACHINE)
ROOT = $(DESTDIR)$(PREFIX)
SHARE = $(ROOT)/share/amp.c
PLOT_SCRIPTS := plot plot_formats plot_tensors plot_window report
PLOT_PACKAGES := plots readers

install: $(BUILD)/train_gpt ## install under PREFIX (/usr/local)
	install -d "$(ROOT)/bin" "$(SHARE)/configs" $(PLOT_PACKAGES:%="$(SHARE)/scripts/%") "$(SHARE)/data" "$(SHARE)/docs"
	install -m 755 $< "$(ROOT)/bin"
	install -m 755 $(PLOT_SCRIPTS:%=scripts/%.py) "$(SHARE)/scripts"
	install -m 755 data/get_tinyshakespeare.sh data/get_gpt2.py "$(SHARE)/data"
	for package in $(PLOT_PACKAGES); do install -m 644 scripts/$$package/*.py "$(SHARE)/scripts/$$package" || exit; done
	cp -R configs/. "$(SHARE)/configs"
	cp -R docs/. "$(SHARE)/docs"
	install -m 644 README.md LICENSE "$(SHARE)"

# cJSON is the one library that a system is likely to lack, so on Linux it travels along, with its licence.
DIST_DIR ?= dist
DIST_TREE := build/dist-tree/$(DIST_NAME)
dist: ## pack an installed tree into dist/
	@rm -rf $(DIST_TREE) && mkdir -p "$(DIST_DIR)" $(DIST_TREE)/lib
	@$(MAKE) PREFIX=$(DIST_TREE) DESTDIR= install
ifneq ($(findstring linux,$(MACHINE)),)
	cp "$$($(CC) -print-file-name=libcjson.so.1)" $(DIST_TREE)/lib/
	find /usr/share/doc/libcjson1 /usr/share/licenses/cjson -name copyright -o -name LICENSE 2>/dev/null | \
	    xargs -I{} cp {} $(DIST_TREE)/lib/libcjson.LICENSE
endif
	tar -czf "$(DIST_DIR)/$(DIST_NAME).tar.gz" -C $(dir $(DIST_TREE)) $(DIST_NAME)
