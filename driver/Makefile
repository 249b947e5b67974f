# SPDX-License-Identifier: (GPL-2.0-only OR BSD-2-Clause)
# Builds the distribution's nfp driver with precompiled.c, as $(BUILD)/nfp.ko. It installs and loads nothing.

KERNEL ?= $(shell uname -r)
HEADERS ?= /lib/modules/$(KERNEL)/build
BUILD ?= build/$(KERNEL)

series := $(shell echo $(KERNEL) | cut -d. -f1,2)
# The kernel's source: a tree, or an archive such as the package linux-source-6.12 installs.
SOURCE ?= $(firstword $(wildcard /usr/src/linux-source-$(series).tar.* /usr/src/linux-source-$(series).0.tar.*))

driver := drivers/net/ethernet/netronome/nfp

module: $(BUILD)/unpacked
	cp -p Kbuild $(BUILD)/
	cp -p precompiled.c $(BUILD)/bpf/
	$(MAKE) -C $(HEADERS) M=$(abspath $(BUILD)) modules
	@echo "Built $(BUILD)/nfp.ko. It is neither installed nor loaded."

$(BUILD)/unpacked:
	@test -d "$(HEADERS)" || { echo "There is no $(HEADERS): install linux-headers-$(KERNEL), or set HEADERS." >&2; exit 1; }
	@test -e "$(SOURCE)" || { echo "The kernel's source is missing: install linux-source-$(series), or set SOURCE." >&2; exit 1; }
	mkdir -p $(BUILD)
	if [ -d "$(SOURCE)" ]; then cp -R "$(SOURCE)/$(driver)/." $(BUILD); \
	else tar -xf "$(SOURCE)" -C $(BUILD) --strip-components=6 --wildcards '*/$(driver)/*'; fi
	touch $@

clean:
	rm -rf build

.PHONY: module clean
